"""The layers of a language model that are not matrix products."""

import opwright as ow


@ow.op
def swiglu(gate, up):
    """`silu(gate) * up`."""
    return gate * ow.sigmoid(gate) * up

"""Each converter against eager PyTorch: values, dtypes and strides."""

import math

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import opwright as ow
import opwright.torch
from opwright.hosts.torch.backend.converters import BUILT_IN


def elementwise(x, n):
    half, small, zero_d = x.bfloat16(), n.to(torch.int8), x[0, 0, 0].double()
    return [
        *(torch.add(x, n, alpha=2), 1 - n * 0.5, n / 3, small * 100, x * zero_d, half + small, n.sin(), 2**x, n**2),
        *(torch.div(n, -3, rounding_mode="trunc"), n // (n.abs() + 1), n % -3, x.fmod(0.7), (x / 0 * 0).sign()),
        *(
            half * 0 + 0.1 == 0.1,
            n > 0.5,
            ~(x > 0) | (n == 1),
            torch.logical_and(x, n) + (n > 0),
            (x * 9).to(torch.uint8),
        ),
        *(x.clamp(-0.5, 0.25), n.clamp(max=0.5), torch.where(x > 0, n, 0.5), x.masked_fill(n > 0, -math.inf)),
        *(F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.leaky_relu(x), x.round(), x.transpose(0, 2).relu()),
    ]


def indexing(x, n):
    rows, columns = n[:, 0, :2].abs() % 2, n[:, 1, :1] % 3 - 2
    views = [x[:, -2:], x[1:, ::2], x[:, 99:], x[-1], x.flatten(0, 1), x[:, :1].expand(-1, 3, -1), *x.split(4, -1)]
    return [
        *[each + 1 for each in views],
        *(x[rows], x[:, rows, columns], x[rows, :, columns], x.index_select(1, rows[0]), F.embedding(rows, x[0])),
        *(
            x.gather(2, n[:1, :2].abs()),
            torch.cat([x, n, x[:, :0]], 1),
            F.pad(x, (1, -2, -1, 8 - x.shape[1] % 8), value=3),
            x.flip(0, -1),
            x.slice_scatter(n[:, 1:-1] / 2, 1, 1, -1),
        ),
        *(torch.arange(1, x.shape[1] + 5, 2, device=x.device), torch.full_like(n, 7), torch.ones(x.shape[1], 4).tril()),
    ]


def reductions(x, n):
    return [
        *(x.sum(), (n > 0).sum(1), x.mean((0, -1), keepdim=True), n.amax(1), *n.min(-1), x.argmax(), (n > 3).any(0)),
        *(x.var(1), x.std(-1, correction=0), n.int().cumsum(1), x.softmax(1), x.log_softmax(-1), x.prod(-1)),
        *(F.layer_norm(x, [6], x[0, 0], x[1, 1]), F.rms_norm(x, [6]), F.normalize(x, dim=-1)),
    ]


def products(x, n):
    q, k = x[:, None].expand(-1, 4, -1, -1) * 2, torch.stack([x, -x], 1)
    hidden = (n[:, None, :, :1] > 0) & (n[:, None, None, :, 1] > -3)  # some queries see no key
    return [
        *(F.linear(x, x[0, :2], x[1, 0, :2]), x @ x.mT, torch.addmm(x[0] / 0, x[0], x[1, :1].expand(6, 6), beta=0)),
        F.conv2d(k, x[:2, :2, :4].reshape(2, 2, 2, 2), x[0, 0, :2], stride=2),
        F.scaled_dot_product_attention(q, k, k + 1, is_causal=True, enable_gqa=True),
        F.scaled_dot_product_attention(k, k, k + 1, hidden, scale=0.3),
        F.scaled_dot_product_attention(*[k.half() * 500] * 3),
    ]


def arguments(batch, length):
    return torch.randn(batch, length, 6), torch.randint(-5, 6, (batch, length, 6))


@pytest.mark.parametrize("function", [elementwise, indexing, reductions, products])
def test_converted_operators_match_eager(function, device):
    compiled = opwright.torch.compile(function, arguments(3, 11), [{1: torch.export.Dim.AUTO}] * 2)
    assert (compiled.report.engines, compiled.report.fallback_ops) == (1, [])
    for inputs in (arguments(3, 11), arguments(3, 14)):
        for at, (got, want) in enumerate(zip(compiled(*inputs), function(*inputs), strict=True)):
            assert_close(got, want, equal_nan=True, msg=lambda text, at=at: f"result {at}: {text}")
            assert got.is_contiguous() == want.is_contiguous(), at


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_the_attention_operators_of_cuda_are_read_rightly(kernel):
    q, k, v = torch.randn(3, 1, 2, 5, 4)
    bias = None if kernel == "flash" else torch.randn(1, 2, 5, 5)
    operator = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention").default
    given = {
        "attn_bias": None if bias is None else ow.ops.constant(bias),
        "compute_log_sumexp": False,
        "dropout_p": 0.0,
        "is_causal": True,
    }
    rest = [given[each.name] for each in operator._schema.arguments if each.name in given]
    types = [ow.TensorType(ow.float32, q.shape)] * 3
    graph = ow.Graph(kernel, lambda *qkv: BUILT_IN[str(operator)](None, *qkv, *rest, scale=0.3), types)
    mask = torch.full((5, 5), -math.inf).triu(1) + (0 if bias is None else bias)
    want = F.scaled_dot_product_attention(q, k, v, mask, scale=0.3)
    assert_close(ow.InferenceSession().load(graph).execute(q, k, v), [want])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, n: F.conv1d(x, x[:, :, :2]), "stride equals its kernel"),
        (lambda x, n: n.to(torch.uint8) > -1, "does not fit uint8"),
        (lambda x, n: n ** n.abs(), "power of integers"),
        (lambda x, n: (x * 1j).exp(), "complex64"),
        (lambda x, n: x[n > 0] * 2, "depends on the data"),
    ],
)
def test_what_a_converter_cannot_do_is_declined(function, reason, device):
    inputs = arguments(2, 3)
    compiled = opwright.torch.compile(function, inputs)
    assert reason in str(compiled.report)
    assert_close(compiled(*inputs), function(*inputs))


@pytest.mark.parametrize("function", [F.embedding, lambda n, x: x[n * 5], lambda n, x: n // (n + 1)])
def test_what_eager_refuses_is_refused(function):
    inputs = torch.tensor([0, -1]), torch.ones(4, 2)
    with pytest.raises((IndexError, RuntimeError)):
        function(*inputs)
    with pytest.raises(AssertionError, match=r"out of range|by zero"):
        opwright.torch.compile(function, inputs)(*inputs)

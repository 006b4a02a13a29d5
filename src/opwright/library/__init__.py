"""Ready-made ops. Each is plain op-language code, so it serves any framework, and can be inlined into other ops."""

from opwright.library.language_models import swiglu

__all__ = [
    "swiglu",
]

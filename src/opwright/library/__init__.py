"""Ready-made ops. Each is plain op-language code, so it serves any framework, and can be inlined into other ops."""

from opwright.library.language_models import (
    add_rms_norm,
    append_paged_kv_cache,
    causal_conv1d,
    cross_entropy,
    geglu,
    layer_norm,
    rms_norm,
    rope,
    single_query_attention,
    softmax,
    swiglu,
    top_k_routing,
)
from opwright.library.precision import adamw, dequantize_fp8, dequantize_int4, dropout, quantize_fp8, quantize_int4

__all__ = [
    "adamw",
    "add_rms_norm",
    "append_paged_kv_cache",
    "causal_conv1d",
    "cross_entropy",
    "dequantize_fp8",
    "dequantize_int4",
    "dropout",
    "geglu",
    "layer_norm",
    "quantize_fp8",
    "quantize_int4",
    "rms_norm",
    "rope",
    "single_query_attention",
    "softmax",
    "swiglu",
    "top_k_routing",
]

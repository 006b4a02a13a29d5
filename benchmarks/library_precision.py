"""The library's ops for low precision and random bits, beside PyTorch."""

import torch
from case import Case
from torch.nn import functional

import opwright as ow
from opwright import library


def quantize_int4(x):
    scale = x.abs().amax(-1).float().clamp_min(1e-30) / 7
    levels = (x / scale[..., None]).round().add(8).byte()
    return levels[..., 0::2] | levels[..., 1::2] << 4, scale


def dequantize_int4(packed, scale, dtype):
    levels = torch.stack((packed & 15, packed >> 4), -1).flatten(-2)
    return ((levels - 8.0) * scale[..., None]).to(getattr(torch, dtype.name))


def quantize_fp8(x):
    scale = x.abs().amax(-1).float().clamp_min(1e-30) / 448
    return (x / scale[..., None]).to(torch.float8_e4m3fn), scale


def dequantize_fp8(x, scale, dtype):
    return (x.float() * scale[..., None]).to(getattr(torch, dtype.name))


def cases(scale, dtype):
    def normal(*shape):
        return torch.randn(shape, dtype=dtype)

    def undoing(op, peer, quantized):
        return Case(op, peer, (*quantized, ow.bfloat16 if dtype is torch.bfloat16 else ow.float32), trained=0)

    def adamw():
        def fused(param, grad, mean, square, _):
            options = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01, "eps": 1e-8}
            torch._fused_adamw_([param], [grad], [mean], [square], [], [step], **options, amsgrad=False, maximize=False)

        step, args = torch.tensor(10.0), (*normal(3, scale << 22), normal(scale << 22) ** 2, 10)
        return Case(library.adamw, fused, args, trained=0, compiles=False, native=True, moved=7 * args[0].nbytes)

    def dropout():  # a small p lets different masks agree, and costs the same
        args = (normal(2048 * scale, 4096), 1e-3, 1)
        return Case(library.dropout, lambda x, p, _: functional.dropout(x, p), args, linear=True, native=True)

    rows = 65536 * scale
    return {
        "quantize_int4": lambda: Case(library.quantize_int4, quantize_int4, (normal(rows, 128),), trained=0),
        "dequantize_int4": lambda: undoing(library.dequantize_int4, dequantize_int4, quantize_int4(normal(rows, 128))),
        "quantize_fp8": lambda: Case(library.quantize_fp8, quantize_fp8, (normal(rows // 32, 4096),), trained=0),
        "dequantize_fp8": lambda: undoing(library.dequantize_fp8, dequantize_fp8, quantize_fp8(normal(rows, 128))),
        "adamw": adamw,
        "dropout": dropout,
    }

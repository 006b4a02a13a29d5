"""Products on a GPU. cuBLASLt's matrices are column-major, so it is asked for the transpose: `b.T @ a.T`."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import threading
import weakref
from ctypes import byref, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, cast

from opwright import dtypes
from opwright.runtime.blas.gemm import Axis, Gemm, Matrix, Place
from opwright.runtime.buffer import Buffer
from opwright.runtime.device import Device
from opwright.runtime.drivers.cuda import CudaDriver, api
from opwright.runtime.parts import Call, Write

# From NVIDIA's headers, under their names there.
CUDA_R_32F, CUDA_R_64F, CUDA_R_16F, CUDA_R_16BF = 0, 1, 2, 14
CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F = 68, 70  # the first does not allow TF32
CUBLAS_OP_N, CUBLAS_OP_T = 0, 1
CUBLAS_STATUS_NOT_SUPPORTED = 15
MATRIX_LAYOUT_BATCH_COUNT, MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 5, 6
MATMUL_DESC_TRANSA, MATMUL_DESC_TRANSB, MATMUL_DESC_EPILOGUE, MATMUL_DESC_BIAS_POINTER = 3, 4, 7, 8
MATMUL_PREF_MAX_WORKSPACE_BYTES, MATMUL_PREF_REDUCTION_SCHEME_MASK, MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 1, 3, 5
EPILOGUE_BIAS, REDUCTION_SCHEME_COMPUTE_TYPE = 4, 2

DTYPES = {
    dtypes.float16: CUDA_R_16F, dtypes.bfloat16: CUDA_R_16BF, dtypes.float32: CUDA_R_32F, dtypes.float64: CUDA_R_64F,
}  # fmt: skip
MAX_SIZE = 2**31 - 1  # of a matrix's axis, and of its stride
_MAX_BATCH = 65535  # of one call, since many kernels count the batch on a short axis of their grid

_lock = threading.Lock()
_workspaces: weakref.WeakValueDictionary[Device, Buffer] = weakref.WeakValueDictionary()


class Heuristic(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t."""

    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", c_size_t),
        ("state", c_int32),
        ("wavesCount", ctypes.c_float),
        ("reserved", c_int32 * 4),
    )


def parts(device: Device, gemm: Gemm) -> list[Call]:
    if max(gemm.m, gemm.n, gemm.k, gemm.a.leading, gemm.b.leading, gemm.out.leading) > MAX_SIZE:
        raise ValueError(f"a matrix on a GPU has sizes and strides of at most {MAX_SIZE}, unlike in {_describe(gemm)}")
    context = cast(CudaDriver, device.driver).context
    with api.current(context), _lock:
        matmul = Matmul(gemm, (32 if device.properties.architecture >= (9, 0) else 4) << 20)  # as NVIDIA advises
        matmul.choose_algorithm(_handle(context))
    # All products of a device run on one queue, so they can share it. Most need next to none.
    workspace = _workspaces.get(device)
    if workspace is None or workspace.nbytes < matmul.best.workspaceSize:
        workspace = _workspaces[device] = Buffer(device, 1 << (max(matmul.best.workspaceSize, 256) - 1).bit_length())
    return [Call(matmul, [Write(workspace, 256), *gemm.uses()], "matmul")]


class Matmul:
    """The descriptors of one product. The library takes one batch axis, so there is a call for each of the rest."""

    def __init__(self, gemm: Gemm, workspace_bytes: int) -> None:
        self.gemm, self._lock = gemm, threading.Lock()
        size, is_double = gemm.dtype.itemsize, gemm.dtype is dtypes.float64
        inner, outer = _split(gemm.batch)
        first = [matrix.place.offset for matrix in (gemm.a, gemm.b, gemm.out)]
        moves = [[[index * size * stride for stride in axis[1:]] for index in range(axis.size)] for axis in outer]
        self.offsets = [tuple(map(sum, zip(first, *steps, strict=True))) for steps in itertools.product(*moves)]
        self.alpha, self.beta = map(ctypes.c_double if is_double else ctypes.c_float, (gemm.scale, 0))

        def layout(matrix: Matrix, rows: int, columns: int, stride: int) -> _Descriptor:
            shape = (rows, columns) if matrix.transposed else (columns, rows)
            made = _Descriptor("MatrixLayout", DTYPES[gemm.dtype], *map(c_uint64, shape), c_int64(matrix.leading))
            if inner.size > 1:
                made[MATRIX_LAYOUT_BATCH_COUNT] = c_int32(inner.size)
                made[MATRIX_LAYOUT_STRIDED_BATCH_OFFSET] = c_int64(stride)
            return made

        def alignment(place: Place, *strides: int) -> int:
            return math.gcd(place.alignment(gemm.dtype), place.offset, *[size * stride for stride in strides])

        self.a = layout(gemm.a, gemm.m, gemm.k, inner.a)
        self.b = layout(gemm.b, gemm.k, gemm.n, inner.b)
        self.out = layout(gemm.out, gemm.m, gemm.n, inner.out)
        a, b, out = (
            alignment(matrix.place, matrix.leading, *[axis[at] for axis in gemm.batch])
            for at, matrix in enumerate((gemm.a, gemm.b, gemm.out), 1)
        )
        types = (CUBLAS_COMPUTE_64F, CUDA_R_64F) if is_double else (CUBLAS_COMPUTE_32F, CUDA_R_32F)
        self.operation = _Descriptor("MatmulDesc", *types)
        for attribute, matrix in ((MATMUL_DESC_TRANSA, gemm.b), (MATMUL_DESC_TRANSB, gemm.a)):
            self.operation[attribute] = c_int32(CUBLAS_OP_T if matrix.transposed else CUBLAS_OP_N)
        if gemm.bias:
            self.operation[MATMUL_DESC_EPILOGUE] = c_uint32(EPILOGUE_BIAS)
            # The heuristic reads only the pointer's alignment.
            self.operation[MATMUL_DESC_BIAS_POINTER] = c_void_p(alignment(gemm.bias))
            out = min(out, alignment(gemm.bias))
        self.preference = _Descriptor("MatmulPreference")
        self.preference[MATMUL_PREF_MAX_WORKSPACE_BYTES] = c_uint64(workspace_bytes)
        # The other schemes round partial sums to the output's type.
        self.preference[MATMUL_PREF_REDUCTION_SCHEME_MASK] = c_uint32(REDUCTION_SCHEME_COMPUTE_TYPE)
        for attribute, least in enumerate((b, a, out, out), MATMUL_PREF_MIN_ALIGNMENT_A_BYTES):  # A, B, C and D
            self.preference[attribute] = c_uint32(least)

    def choose_algorithm(self, handle: c_void_p) -> None:
        self.handle, self.best, found = handle, Heuristic(), c_int32()
        descriptors = self.operation, self.b, self.a, self.out, self.out, self.preference
        status = library().cublasLtMatmulAlgoGetHeuristic(handle, *descriptors, 1, byref(self.best), byref(found))
        if status := status or (self.best.state if found.value else CUBLAS_STATUS_NOT_SUPPORTED):
            raise RuntimeError(f"cuBLASLt found no algorithm for {_describe(self.gemm)}: {_status_name(status)}")

    def __call__(self, stream: int, workspace: int, a: int, b: int, out: int, bias: int = 0) -> None:
        with self._lock:
            if self.gemm.bias:
                self.operation[MATMUL_DESC_BIAS_POINTER] = c_void_p(bias + self.gemm.bias.offset)
            for at_a, at_b, at_out in self.offsets:
                result = c_void_p(out + at_out), self.out
                _call(
                    "Matmul", self.handle, self.operation,
                    byref(self.alpha), c_void_p(b + at_b), self.b, c_void_p(a + at_a), self.a,
                    byref(self.beta), *result, *result,
                    byref(self.best.algo), c_void_p(workspace), c_size_t(self.best.workspaceSize), c_void_p(stream),
                )  # fmt: skip


def _split(batch: tuple[Axis, ...]) -> tuple[Axis, list[Axis]]:
    """The axis that the library takes, and the others."""
    *outer, longest = sorted(batch) or [Axis(1, 0, 0, 0)]
    size = next(size for size in range(min(longest.size, _MAX_BATCH), 0, -1) if not longest.size % size)
    return longest._replace(size=size), [*outer, Axis(longest.size // size, *[size * each for each in longest[1:]])]


def _describe(gemm: Gemm) -> str:
    return f"the {gemm.dtype} product of ({gemm.m}, {gemm.k}) and ({gemm.k}, {gemm.n})"


class _Descriptor:
    """An opaque object of the library, in host memory."""

    def __init__(self, kind: str, *args: object) -> None:
        self.kind, self._as_parameter_ = kind, c_void_p()
        _call(f"{kind}Create", byref(self._as_parameter_), *args)
        weakref.finalize(self, getattr(library(), f"cublasLt{kind}Destroy"), self._as_parameter_).atexit = False

    def __setitem__(self, attribute: int, value: Any) -> None:
        _call(f"{self.kind}SetAttribute", self, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


@functools.cache
def _handle(context: int) -> c_void_p:
    """For the current context."""
    handle = c_void_p()
    if status := library().cublasLtCreate(byref(handle)):
        raise RuntimeError(f"cuBLASLt could not start ({_status_name(status)}). If it is too new: {_install_command()}")
    return handle


def _call(function: str, *args: object) -> None:
    if status := getattr(library(), f"cublasLt{function}")(*args):
        raise RuntimeError(f"cublasLt{function} failed with {_status_name(status)}")


def _status_name(status: int) -> str:
    return ctypes.string_at(library().cublasLtGetStatusName(status)).decode()


@functools.cache
def library() -> ctypes.CDLL:
    """The one that is loaded already, or else that of NVIDIA's wheels, of conda or of the system."""
    from cuda import pathfinder

    try:
        loaded = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path)
    except (RuntimeError, OSError) as error:
        raise RuntimeError(f"matrix products on a GPU need cuBLASLt: {_install_command()}") from error
    loaded.cublasLtGetStatusName.restype = c_void_p
    return loaded


def _install_command() -> str:
    return "pip install nvidia-cublas" + ("" if api.call("cuDriverGetVersion") >= 13000 else "-cu12")

"""The process's one thread pool, which native code calls without the GIL. The code itself is in pool.ll.

A host kernel is `void kernel(const int64_t *args, int64_t group, int64_t groups)`.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import string
import sys
from collections.abc import Callable
from pathlib import Path

from opwright.runtime import jit, llvm

MAX_THREADS = 1024
SHARED_COPY_BYTES = 2**20  # from here on, a copy is worth several threads

_PLATFORMS = {
    "x86_64": {"futex": "202", "pause": "@llvm.x86.sse2.pause()", "declare": "@llvm.x86.sse2.pause()"},
    "aarch64": {"futex": "98", "pause": "@llvm.aarch64.isb(i32 15)", "declare": "@llvm.aarch64.isb(i32)"},
}
_SHARE_BYTES = SHARED_COPY_BYTES // 4
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/self/stat

_library: jit.Library | None = None
_openmp: dict[str, int] = {}
_importing_process = os.getpid()


def parallel_address() -> int:
    """`void parallel(kernel, const int64_t *args, int64_t groups)`: runs each group once, and returns when all ended.

    The caller works too. A single group, a nested job and a job that finds the pool busy run on the calling thread.
    """
    return _native()["parallel"]


def thread_count_address() -> int:
    """`int64_t thread_count(void)`: the most threads that a job started now would run on."""
    return _native()["thread_count"]


@functools.cache
def parallel() -> Callable[[int, object, int], None]:
    """The function at `parallel_address`, which lets go of the GIL."""
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(parallel_address())


def copy(destination: int, source: int, nbytes: int, descriptor: int = -1) -> bool:
    """Copies memory on several threads, or from the offset `source` of a file. Returns whether all of it came."""
    # One thread is slower than a GPU's link, and half of them use up the memory's bandwidth.
    groups = min(nbytes // _SHARE_BYTES, thread_count() // 2) or 1
    args = (ctypes.c_int64 * 5)(destination, source, nbytes, descriptor, 0)
    parallel()(_native()["copy"], args, groups)
    return not args[4]


def thread_count() -> int:
    return int(ctypes.PYFUNCTYPE(ctypes.c_int64)(thread_count_address())())


def use_openmp(library: str) -> bool:
    """Runs later jobs on the OpenMP team of a loaded library, since two spinning pools fight for the cores.

    `library` is the path of the OpenMP runtime, or of anything linked to it, such as `torch._C.__file__`.
    Returns whether there is such a runtime.
    """
    try:
        loaded = ctypes.CDLL(library, mode=os.RTLD_NOLOAD)
        # GOMP_parallel comes last: once it is set, running code uses the others.
        names = ("omp_get_max_threads", "omp_get_thread_num", "GOMP_parallel")
        functions = {name: jit.address_of(loaded[name]) for name in names}
    except (OSError, AttributeError):
        return False
    with llvm.lock:
        _openmp.update(functions)
        if _library is not None:
            _configure(_library)
    return True


def source(architecture: str) -> str:
    platform = _PLATFORMS[architecture]
    template = string.Template(Path(__file__).with_suffix(".ll").read_text())
    return f"{template.substitute(platform)}\ndeclare void {platform['declare']}"


def _native() -> jit.Library:
    global _library  # noqa: PLW0603
    with llvm.lock:
        if _library is None:
            if torch_library := getattr(sys.modules.get("torch._C"), "__file__", None):
                use_openmp(torch_library)
            library = jit.Library(llvm.compile_object(source(jit.architecture()), level=0), permanent=True)
            _configure(library)
            _library = library
        return _library


def _configure(library: jit.Library) -> None:
    settings = dict(_openmp)
    if _is_forked():
        settings["GOMP_parallel"] = 0  # libgomp would wait for ever for the parent's threads
    if requested := _requested_threads():
        settings["limit"] = requested
    else:
        # OpenMP has already read the affinity, and may since have bound this thread to a single core.
        cores = MAX_THREADS if settings.get("GOMP_parallel") else len(os.sched_getaffinity(0))
        settings["limit"] = min(cores, cgroup_quota(), MAX_THREADS)
        settings["team_cap"] = _openmp.get("omp_get_max_threads", 0)
    for name, value in settings.items():
        ctypes.c_int64.from_address(library[name]).value = value


def _requested_threads() -> int | None:
    text = os.environ.get("OPWRIGHT_NUM_THREADS", "").strip()
    if not text:
        return None
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= MAX_THREADS):
        raise ValueError(f"OPWRIGHT_NUM_THREADS must be a whole number from 1 to {MAX_THREADS}, not {text!r}")
    return int(text)


def cgroup_quota(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """The CPUs' worth of time that this process's control group and its ancestors allow, rounded up."""
    quota = MAX_THREADS
    try:
        entries = [line.split(":", 2) for line in membership.read_text().splitlines()]
    except OSError:
        return quota
    for _, controllers, path in entries:
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # versions 1 and 2
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                text = " ".join((root / controllers / folder / name).read_text() for name in files)
                allowed, period = map(int, text.split())
                if allowed > 0:
                    quota = min(quota, math.ceil(allowed / period))
    return quota


def _is_forked() -> bool:
    """Also true if the fork came before this module was imported."""
    if os.getpid() != _importing_process:
        return True
    try:
        return bool(int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    except OSError:
        return False


def _restart_in_child() -> None:
    if _library is not None:
        for name in ("busy", "workers", "sleepers", "active", "caller_sleeps"):
            ctypes.c_int32.from_address(_library[name]).value = 0
        for name in ("job", "GOMP_parallel"):
            ctypes.c_int64.from_address(_library[name]).value = 0
        _configure(_library)


os.register_at_fork(after_in_child=_restart_in_child)

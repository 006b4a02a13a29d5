"""What only the CUDA driver does. The contract that it shares with the others is in test_devices.py."""

import ctypes
import gc
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from launching import launch

from opwright import dtypes
from opwright import runtime as rt
from opwright.runtime import device as devices
from opwright.runtime import tensor
from opwright.runtime.drivers.cuda import api
from opwright.runtime.tensor import Tensor

# `late` spins for some cycles, passes a value through shared memory at an offset, and adds it to *out.
PTX = """
.version 7.0
.target sm_75
.address_size 64
.extern .shared .align 16 .b8 scratch[];
.visible .entry late(.param .u64 out, .param .u32 value, .param .u32 offset, .param .u64 cycles) {
    .reg .b32 %v, %s, %o; .reg .b64 %p, %end, %now; .reg .pred %wait;
    ld.param.u64 %end, [cycles];
    mov.u64 %now, %clock64;
    add.u64 %end, %end, %now;
spin:
    mov.u64 %now, %clock64;
    setp.lt.u64 %wait, %now, %end;
    @%wait bra spin;
    ld.param.u32 %v, [value];
    ld.param.u32 %o, [offset];
    mov.u32 %s, scratch;
    add.u32 %s, %s, %o;
    st.volatile.shared.u32 [%s], %v;
    ld.volatile.shared.u32 %v, [%s];
    ld.param.u64 %p, [out];
    red.add.u32 [%p], %v;
    ret;
}"""
SLOW = 200_000_000  # cycles: long enough for a missing wait to show


def add(gpu, out, value, cycles=0, shared_bytes=4):
    arguments = [out._buffer, np.int32(value), np.int32(shared_bytes - 4), cycles]
    launch(rt.Image(gpu, PTX)["late"], 1, 1, shared_bytes, arguments)


def zero(gpu):
    return Tensor.from_numpy(np.zeros(1, np.int32)).to(gpu)


def native(name, *arguments):
    function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * len(arguments))(api.native_address(name))
    assert function(*arguments) == 0


def launch_natively(entry, out, value, stream):
    slots = (ctypes.c_int64 * 4)(out.data_ptr(), value, 0, 0)
    pointers = (ctypes.c_void_p * 4)(*[ctypes.addressof(slots) + 8 * index for index in range(4)])
    native("cuLaunchKernel", entry.address, 1, 1, 1, 1, 1, 1, 4, stream, ctypes.addressof(pointers), 0)


@pytest.fixture
def cubin(tmp_path):
    if not shutil.which("ptxas"):
        pytest.skip("needs ptxas")

    def assemble(architecture):
        (tmp_path / "late.ptx").write_text(PTX)
        subprocess.run(["ptxas", "-arch", architecture, "-o", "late.cubin", "late.ptx"], cwd=tmp_path, check=True)
        return (tmp_path / "late.cubin").read_bytes()

    return assemble


def test_the_sample_kernel_assembles(cubin):
    assert b".text.late" in cubin("sm_90")


def test_a_cubin_loads(gpu, cubin):
    out = zero(gpu)
    image = rt.Image(gpu, cubin("sm_{}{}".format(*gpu.properties.architecture)))
    launch(image["late"], 3, 32, 4, [out._buffer, np.int32(1), np.int32(0), 0])
    assert out.to_numpy()[0] == 96


def test_properties_agree_with_pytorch(gpu):
    ours, theirs = gpu.properties, torch.cuda.get_device_properties(0)
    assert devices.accelerator_count() == torch.cuda.device_count()
    assert (ours.name, ours.architecture) == (theirs.name, (theirs.major, theirs.minor))
    assert ours.multiprocessors == theirs.multi_processor_count
    assert ours.max_shared_bytes == theirs.shared_memory_per_block_optin


def test_the_driver_reads_the_ptx_version_it_reports(gpu):
    version = ".version {}.{}".format(*divmod(gpu.properties.code_version, 10))
    assert rt.Image(gpu, PTX.replace(".version 7.0", version))["late"].address


def test_a_ptx_error_carries_the_log(gpu):
    with pytest.raises(ValueError, match="nonsense"):
        rt.Image(gpu, PTX.replace("red.add", "nonsense.add"))


def test_all_of_shared_memory_can_be_used(gpu):
    out, most = zero(gpu), gpu.properties.max_shared_bytes
    add(gpu, out, 7, shared_bytes=most)
    assert out.to_numpy()[0] == 7
    entry = rt.Image(gpu, PTX)["late"]
    assert entry.resident_groups(256, most) == 1 < entry.resident_groups(256)


def test_the_context_is_pytorchs_and_new_threads_need_no_set_up(gpu):
    def current():
        context = ctypes.c_uint64()
        native("cuCtxGetCurrent", ctypes.addressof(context))
        return context.value

    def work(value):
        out, popped = zero(gpu), ctypes.c_uint64()
        add(gpu, out, value)
        native("cuCtxPushCurrent", gpu.driver.context)
        native("cuCtxPopCurrent", ctypes.addressof(popped))
        return int(out.to_numpy()[0]), popped.value, current()

    torch.ones(1, device="cuda").item()
    assert current() == gpu.driver.context
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(50))) == [(value, gpu.driver.context, 0) for value in range(50)]


def test_an_image_loads_and_launches_during_graph_capture(gpu):
    out, graph = torch.zeros(1, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        entry = rt.Image(gpu, PTX + "// not loaded before")["late"]
        assert entry.resident_groups(32, gpu.properties.max_shared_bytes) == 1
        launch_natively(entry, out, 5, torch.cuda.current_stream().cuda_stream)
    del entry
    graph.replay()
    graph.replay()
    assert out.item() == 10


@pytest.mark.parametrize("side_stream", [False, True])
def test_dlpack_orders_streams_both_ways(gpu, side_stream):
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
        for _ in range(2):  # the first round loads kernels, which may itself wait
            theirs = torch.zeros(1, dtype=torch.int32, device="cuda")
            torch.cuda._sleep(SLOW)
            theirs.fill_(3)
            assert Tensor.from_dlpack(theirs).to_numpy()[0] == 3
            ours = zero(gpu)
            add(gpu, ours, 4, SLOW)
            assert torch.from_dlpack(ours).item() == 4


def test_synchronize_waits_for_other_streams(gpu):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(SLOW)
    gpu.synchronize()
    assert stream.query()


def test_borrowed_memory_is_returned_only_after_our_work(gpu):
    gpu.synchronize()
    before = torch.cuda.memory_allocated()
    ours = Tensor.from_dlpack(torch.zeros(1, dtype=torch.int32, device="cuda"))
    add(gpu, ours, 1, SLOW)
    del ours
    assert torch.cuda.memory_allocated() > before
    gpu.synchronize()
    assert torch.cuda.memory_allocated() <= before


def test_unreachable_memory_is_reused(gpu):
    third = torch.cuda.mem_get_info()[0] // 3
    for _ in range(8):
        cycle = [tensor.empty(gpu, (third,), dtypes.uint8)]
        cycle.append(cycle)
        assert tensor.address(cycle[0])
    del cycle
    gc.collect()
    gpu.synchronize()


def test_memory_of_another_device_is_refused(gpu):
    with pytest.raises(ValueError, match="cannot address a buffer on cpu"):
        launch(rt.Image(gpu, PTX)["late"], 1, args=[rt.Buffer(rt.host(), 4), np.int32(0), np.int32(0), 0])
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(zero(gpu), copy=False)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_the_gpu(gpu):
    if not (child := os.fork()):
        try:
            devices.synchronize()
            rt.Buffer(gpu, 4)
        except RuntimeError as error:
            os._exit(0 if "forked child" in str(error) else 2)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0

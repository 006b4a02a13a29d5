"""The CUDA call path: against a stand-in for the driver everywhere, and on a real GPU where there is one."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import programs
import pytest
import torch
from torch.testing import assert_close

import opwright as ow
from opwright.call import targets
from opwright.runtime import jit, tensor
from opwright.runtime.device import Device
from opwright.runtime.drivers.base import Properties
from opwright.runtime.drivers.cuda import api as cuda
from opwright.runtime.drivers.host import HostDriver

Word, Words = ctypes.c_uint64, ctypes.POINTER(ctypes.c_uint64)


class RecordingDriver(HostDriver):
    """Notes each launch instead of running it."""

    kind, host_addressable, context, native_queue = "cuda", False, 0xC0FFEE, 0x57
    properties = Properties("stand-in", 2**31 - 1, 1024, 132, (9, 0), 87, 227 << 10)

    def __init__(self):
        self.contexts, self.launches, self.counts, self.result = [0], [], [], 0
        launch_type = ctypes.CFUNCTYPE(ctypes.c_int, Word, *[ctypes.c_uint] * 7, Word, ctypes.POINTER(Words), Word)
        self.functions = {
            "cuLaunchKernel": launch_type(self.record),
            "cuCtxGetCurrent": ctypes.CFUNCTYPE(ctypes.c_int, Words)(
                lambda p: p.__setitem__(0, self.contexts[-1]) or 0
            ),
            "cuCtxPushCurrent": ctypes.CFUNCTYPE(ctypes.c_int, Word)(lambda c: self.contexts.append(c) or 0),
            "cuCtxPopCurrent": ctypes.CFUNCTYPE(ctypes.c_int, Words)(lambda p: self.contexts.pop() * 0),
        }

    def load(self, binary):
        return binary.decode()

    def function(self, module, name):
        self.counts.append(module.split(f".entry {name}(")[1].split(")")[0].count(".param"))
        return len(self.counts)

    def parameters(self, module, name):
        return None

    def record(self, kernel, x, y, z, threads, threads_y, threads_z, shared, stream, parameters, extra):
        values = [parameters[at][0] for at in range(self.counts[kernel - 1])]
        self.launches.append(((y, z, threads_y, threads_z, extra), x * threads, self.contexts[-1], stream, values))
        return self.result


@pytest.fixture
def mock(monkeypatch):
    driver = RecordingDriver()
    monkeypatch.setattr(cuda, "native_address", lambda name: jit.address_of(driver.functions[name]))
    return Device("cuda:stand-in", driver, 3)


def test_a_launch_gets_its_context_stream_and_parameters(mock):
    op, x = ow.op(lambda x, y: x + y), tensor.empty(mock, (1000,), ow.float32)
    for current in (0, 0xBAD, mock.driver.context):
        mock.driver.contexts = [current]
        out = op(x, 2.0)
        ones, threads, context, stream, values = mock.driver.launches.pop()
        assert (ones, context, stream, mock.driver.contexts) == ((1, 1, 1, 1, 0), 0xC0FFEE, 0x57, [current])
        assert threads > 0
        assert {tensor.address(x), tensor.address(out), np.float64(2).view(np.uint64)} <= set(values)
    op(tensor.empty(mock, (0,), ow.float32), 2.0)
    with pytest.raises(ValueError, match="x is on cuda:stand-in, y is on cpu"):
        op(x, np.ones(1000, np.float32))
    for mock.driver.result, message in ((701, "OUT_OF_RESOURCES"), (719, "is lost.*LAUNCH_FAILED"), (0, "is lost")):
        with pytest.raises(RuntimeError, match=message):
            op(x, 2.0)


def test_host_arrays_sent_to_a_gpu_keep_their_layout(mock, monkeypatch):
    monkeypatch.setattr(targets, "cuda", lambda: mock)
    x = np.arange(40, dtype=np.float32)[-2::-3]
    with targets.using_target("cuda"):
        assert ow.op(lambda x: x + 1)(x).shape == x.shape
    values = mock.driver.launches[-1][-1]
    assert values[0] != x.ctypes.data
    assert values[0] % 64 == x.ctypes.data % 64
    assert -3 % 2**64 in values


@pytest.mark.parametrize("notice", [lambda op, x: op(x), lambda op, x: x.device.wait()], ids=["call", "wait"])
def test_a_reported_error_is_raised_once_and_later(mock, notice):
    op, x = ow.op(programs.newton_sqrt.__wrapped__), tensor.empty(mock, (10,), ow.float32)
    op(x)
    address, base = mock.driver.launches[-1][-1][-2:]
    Word.from_address(address).value = base
    with pytest.raises(AssertionError, match=r"(?s)newton_sqrt.*assert x >= 0"):
        notice(op, x)
    notice(op, x)


@pytest.mark.parametrize(
    ("capability", "ptx", "want"), [(90, 87, "sm_90 +ptx81"), (103, 90, "sm_100 +ptx86"), (150, 85, "sm_90 +ptx81")]
)
def test_the_architecture_suits_the_device_and_its_driver(capability, ptx, want):
    target = targets._gpu(capability, ptx, 1)
    assert f"{target.cpu} {target.features}" == want


def test_a_side_stream_and_a_captured_graph(gpu):
    x, stream, graph = torch.randn(64, 512, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    programs.add_one(x)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        late = programs.add_one(x * 2)
    stream.synchronize()
    assert_close(late, x * 2 + 1)
    with torch.cuda.graph(graph):
        out = programs.softmax(x.view(1, -1))  # compiled and loaded during the capture
    x.normal_()
    graph.replay()
    assert_close(out, x.view(1, -1).softmax(-1))


def test_errors_wait_for_nothing_and_leave_the_gpu_usable(gpu, monkeypatch):
    good, bad = torch.tensor([0, 1], device="cuda"), torch.tensor([0, 9], device="cuda")
    programs.histogram(good, 2)
    torch.cuda._sleep(100_000_000)
    programs.histogram(bad, 2)
    assert not torch.cuda.current_stream().query()
    with pytest.raises(IndexError, match="histogram"):
        ow.synchronize()
    assert programs.histogram(good, 2).tolist() == [1, 1]
    monkeypatch.setenv("OPWRIGHT_SYNC", "1")
    with pytest.raises(IndexError, match="histogram"):
        ow.op("n -> bins")(programs.histogram.__wrapped__)(bad, 2)


def test_new_threads_gradients_and_the_reference(gpu):
    x = torch.randn(9, 33, device="cuda", requires_grad=True)
    programs.softmax(x)
    with ThreadPoolExecutor(1) as thread:
        out = thread.submit(programs.softmax, x).result()
    assert_close(torch.autograd.grad(out[:, 0].sum(), x), torch.autograd.grad(x.softmax(-1)[:, 0].sum(), x))
    assert_close(programs.softmax.reference(x), out)
    assert_close(programs.keep_positive(x[0]), x[0][x[0] > 0])
    ours, theirs = torch.rand(9, 4, device="cuda").repeat(2, 1, 1)
    programs.adamw(*ours.unbind(-1), 1, 0.1)
    programs.adamw.reference(*theirs.unbind(-1), 1, 0.1)
    assert_close(ours, theirs)


def test_tensors_of_our_own_and_mixed_devices(gpu):
    values = np.array([1, -2, 3], np.float32)
    x = ow.Tensor.from_numpy(values).to(gpu)
    for _ in range(2):
        assert programs.add_one(x).to_numpy().tolist() == [2, -1, 4]
    assert programs.keep_positive(x).to_numpy().tolist() == [1, 3]
    assert programs.add_one(1.0, device=gpu).device is gpu
    with pytest.raises(ValueError, match="one device"):
        programs.swiglu(torch.ones(3, device="cuda"), torch.ones(3))

"""What every driver promises: buffers, copies, images and launches."""

import copy
import pickle
import struct
import subprocess
import sys

import numpy as np
import pytest
from launching import launch

import opwright as ow
from opwright import runtime as rt
from opwright.runtime import device as devices
from opwright.runtime import elf, jit, llvm, pool
from opwright.runtime.drivers import host

# out[group] = out[group] * scale + shift, for each calling convention.
BODY = """
  %at = getelementptr double, ptr %out, i64 %group
  %old = load double, ptr %at
  %factor = sitofp i64 %scale to double
  %scaled = fmul double %old, %factor
  %new = fadd double %scaled, %shift
  store double %new, ptr %at
  ret void
}"""
UNPACK = """
  %slots = load {ptr, i64, double}, ptr %args
  %out = extractvalue {ptr, i64, double} %slots, 0
  %scale = extractvalue {ptr, i64, double} %slots, 1
  %shift = extractvalue {ptr, i64, double} %slots, 2"""
GROUP = "\n%narrow = call i32 @{}()\n%group = zext i32 %narrow to i64"


def binary(device):
    if device.kind == "host":
        return llvm.compile_object("define void @affine(ptr %args, i64 %group, i64 %groups) {" + UNPACK + BODY)
    if device.kind == "simulator":
        head = "declare i32 @ow_group()\ndefine void @affine(ptr %args) {"
        return llvm.compile_object(head + UNPACK + GROUP.format("ow_group") + BODY)
    block = "llvm.nvvm.read.ptx.sreg.ctaid.x"
    head = f"declare i32 @{block}()\ndefine ptx_kernel void @affine(ptr %out, i64 %scale, double %shift) {{"
    return llvm.compile_assembly(head + GROUP.format(block) + BODY, "nvptx64-nvidia-cuda", "sm_75")


def over(array):
    return rt.Buffer._wrap(rt.host(), array.ctypes.data, array.nbytes, array, not array.flags.writeable)


def filled(device, values):
    buffer = rt.Buffer(device, 8 * len(values))
    rt.copy(over(np.array(values, np.float64)), buffer)
    return buffer


def contents(buffer):
    array = np.empty(buffer.nbytes // 8)
    rt.copy(buffer, over(array))
    return array.tolist()


def test_importing_the_runtime_loads_no_compiler_or_driver():
    source = "import sys, opwright.runtime.tensor as t; t.host(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True).stdout.split()
    assert "numpy" in modules and not {"llvmlite", "cuda.bindings", "torch", "ml_dtypes"} & set(modules)


def test_a_device_is_opened_once():
    assert rt.host() is rt.host() is devices.CPU()
    assert rt.host().properties.name


@pytest.mark.parametrize("index", [-1, 1000])
def test_a_missing_gpu_is_named(index):
    with pytest.raises(RuntimeError, match=f"cannot open GPU {index}: "):
        devices.Accelerator(index)


def test_views_and_copies(target):
    buffer = filled(target, [1, 2, 3, 4])
    assert buffer.address % 64 == 0
    rt.copy(filled(target, [8, 9]), buffer.view(8, 16))
    rt.copy(buffer.view(0, 8), buffer.view(16, 16).view(8, 8))
    assert contents(buffer) == [1, 8, 9, 1]
    assert contents(filled(target, [])) == []


@pytest.mark.parametrize(("offset", "size"), [(-1, 1), (0, 33), (32, 1), (8, -1)])
def test_a_view_is_bounds_checked(target, offset, size):
    with pytest.raises(ValueError, match="do not lie within"):
        rt.Buffer(target, 32).view(offset, size)


def test_bad_copies_are_refused(target):
    buffer = filled(target, [1, 2, 3])
    for src, dst, message in [
        (buffer, rt.Buffer(target, 8), "24 bytes to one of 8"),
        (buffer.view(0, 16), buffer.view(8, 16), "overlap"),
        (buffer, over(np.frombuffer(bytes(24))), "read-only"),
    ]:
        with pytest.raises(ValueError, match=message):
            rt.copy(src, dst)
    assert contents(buffer) == [1, 2, 3]


@pytest.mark.parametrize("nbytes", [2**50, 2**70])
def test_running_out_of_memory_is_survived(target, nbytes):
    with pytest.raises(rt.OutOfMemory, match=f"{target} cannot allocate {nbytes} bytes"):
        rt.Buffer(target, nbytes)
    assert contents(filled(target, [5])) == [5]


def test_synchronize_leaves_an_eighth_of_the_budget_cached():
    device = rt.memory_device("cached")
    device._heaps["device"].host_addressable = False  # the host's own limit is too large for a test
    device.budget = 2**16
    buffers = [rt.Buffer(device, 2**10) for _ in range(40)]
    del buffers
    assert device.allocated == 40 * 2**10
    device.synchronize()
    assert device.allocated == 2**13


def test_launches_run_in_order(target):
    entry, buffer = rt.Image(target, binary(target))["affine"], filled(target, range(100))
    launch(entry, 100, args=[buffer, -3, 0.5])
    launch(entry, 50, args=[buffer, np.int64(2**40), np.float64(1)])
    launch(entry, 0, args=[buffer, 0, 0.0])
    first = np.arange(100) * -3 + 0.5
    assert contents(buffer) == [*(first[:50] * 2**40 + 1), *first[50:]]
    assert entry.resident_groups(1) >= 1


def test_a_kernel_can_write_mapped_memory(target):
    word = rt.Buffer(target, 8, "mapped")
    rt.copy(filled(target, [3]), word)
    launch(rt.Image(target, binary(target))["affine"], 1, args=[word, 2, 1.0])
    assert contents(word) == [7]


def test_bad_launches_are_refused(target):
    entry = rt.Image(target, binary(target))["affine"]
    for sizes, message in [((-1, 1, 0), "groups"), ((1, 2048, 0), "threads"), ((1, 1, 2**20), "shared memory")]:
        with pytest.raises(ValueError, match=message):
            launch(entry, *sizes)
    for argument in (2**64, "text", np.complex128(1)):
        with pytest.raises((ValueError, TypeError), match="at most 64 bits"):
            launch(entry, 1, args=[argument])


def test_bad_images_leave_the_device_usable(target):
    good = binary(target)
    for bad in (b"", b"not a binary", good[:40], good[: len(good) - 30]):
        with pytest.raises(ValueError, match="cannot load the image"):
            rt.Image(target, bad)
    with pytest.raises(KeyError, match="no kernel named 'missing'"):
        rt.Image(target, good)["missing"]
    assert rt.Image(target, good)["affine"].address


def test_no_damaged_byte_of_an_objects_tables_ends_the_process(tmp_path):
    (tmp_path / "good.o").write_bytes(binary(rt.host()))
    source = """if True:
        from opwright import runtime as rt
        good, refused = open("good.o", "rb").read(), 0
        for at in range(len(good)):
            for value in (0, good[at] ^ 0x81):
                try:
                    rt.Image._own(rt.host(), good[:at] + bytes([value]) + good[at + 1 :])["affine"]
                except (ValueError, KeyError):
                    refused += 1
        print(refused)
    """
    done = subprocess.run([sys.executable, "-c", source], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert int(done.stdout) > 100


@pytest.mark.skipif(jit.architecture() != "x86_64", reason="damages a relocation of x86-64")
def test_damage_that_would_abort_the_linker_is_refused():
    source = "@table = global i32 7\ndefine i32 @read() { %x = load i32, ptr @table\n ret i32 %x }"
    good = llvm.compile_object(source)
    relocations = next(part for part in elf.sections(good) if part.kind == 4)
    damaged = bytearray(good)
    struct.pack_into("<QI", damaged, relocations.offset, 0, 42)  # a GOT load with no room for its instruction
    with pytest.raises(ValueError, match="the linker crashes"):
        rt.Image(rt.host(), damaged)
    assert rt.Image(rt.host(), good)["read"].address


def test_a_long_copy_on_the_pool_moves_every_byte(monkeypatch):
    monkeypatch.setattr(pool, "thread_count", lambda: 14)
    monkeypatch.setattr(host, "_STEP_BYTES", 2**21 - 3)
    source, target = np.random.default_rng(0).integers(1, 256, 2**21 + 77, np.uint8), np.zeros(2**21 + 79, np.uint8)
    rt.copy(over(source), over(target[1:-1]))
    assert (target[1:-1] == source).all() and target[0] == target[-1] == 0


def test_an_object_for_another_processor_is_refused():
    other = "aarch64" if jit.architecture() == "x86_64" else "x86_64"
    with pytest.raises(ValueError, match="not a relocatable object for"):
        rt.Image(rt.host(), llvm.compile_object("define void @f() { ret void }", f"{other}-unknown-linux-gnu"))


def test_an_executable_is_foreign_and_not_damaged():
    with open(sys.executable, "rb") as file, pytest.raises(ValueError, match="not a relocatable object"):
        rt.Image(rt.host(), file.read())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("@n = internal thread_local global i32 0", "thread-local variable 'n'"),
        ("@n = external thread_local global i32", "thread-local variable 'n'"),
        ("@n = internal ifunc i32 (), ptr @f", "indirect function 'n'"),
        ('@n = global ptr @f, section ".init_array.00101"', "constructors"),
    ],
)
def test_what_the_linker_would_not_set_up_is_refused(source, message):
    with pytest.raises(ValueError, match=message):
        rt.Image(rt.host(), llvm.compile_object(source + "\ndefine ptr @f() { ret ptr @n }"))


def test_a_file_that_is_open_twice_still_overlaps_itself(tmp_path):
    written = rt.disk().create(tmp_path / "file", 24)
    rt.copy(filled(rt.host(), [1, 2, 3]), written)
    opened = rt.disk().open(tmp_path / "file")
    with pytest.raises(ValueError, match="overlap"):
        rt.copy(opened.view(0, 16), written.view(8, 16))
    rt.copy(opened.view(0, 8), written.view(8, 8))
    assert contents(opened) == [1, 1, 3]


def test_opwrights_dtypes_serve_like_numpys():
    with filled(rt.host(), [1.5]).read(ow.float64) as array:
        assert array.tolist() == [1.5] and rt.Scalar(0, ow.int32).dtype == np.int32


@pytest.mark.parametrize("duplicate", [copy.copy, pickle.dumps])
def test_a_device_is_not_duplicated(duplicate):
    with pytest.raises(TypeError, match="open it again"):
        duplicate(rt.host())


def test_a_driver_that_could_not_keep_its_work_in_order_is_refused():
    class Hasty(host.HostDriver):
        queues = ("only",)

    with pytest.raises(TypeError, match="Hasty has queues, so it needs `signal` and `wait`"):
        rt.open_device("hasty", Hasty)
    Hasty.wait = lambda *_: True
    with pytest.raises(ValueError, match="hasty cannot call a library"):
        rt.Submission(rt.open_device("hasty", Hasty), [rt.Call(print)])


def test_each_wait_calls_the_hooks(target, monkeypatch):
    def report():
        raise IndexError("from a kernel")

    buffer = filled(target, [1])
    monkeypatch.setattr(target, "wait_hooks", [report])
    for wait in (target.wait, target.synchronize, devices.synchronize, lambda: contents(buffer)):
        with pytest.raises(IndexError, match="from a kernel"):
            wait()

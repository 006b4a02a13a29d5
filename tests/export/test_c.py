"""`opwright export --to c`."""

import ctypes
import subprocess
from pathlib import Path

import pytest

import opwright as ow
from opwright.cli import main
from opwright.runtime import dlpack, llvm

HERE = Path(__file__).parent
MORE = """
from export.sample import *

@ow.op(mutates="total")
def accumulate(total, x=None):
    total[...] += 1 if x is None else x
"""
PLAIN = "import opwright as ow\n@ow.op\ndef twice(x):\n    return x * 2\n"


def export(folder, source, *flags, op=""):
    (folder / "ops.py").write_text(source)
    return main(["export", f"{folder / 'ops.py'}{op}", "--to", "c", "-o", str(folder / "libops.so"), *flags])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_c_program_calls_the_library(tmp_path, device):
    source = MORE + "__all__ = ['accumulate']"
    assert export(tmp_path, source, "--target", device) == 0
    command = ["cc", "-Wall", "-Werror", "-I.", HERE / "caller.c", "-L.", "-lops", "-lm", "-pthread"]
    command += ["-Wl,-rpath,$ORIGIN", *["-DON_GPU", "-l:libcuda.so.1"] * (device == "cuda")]
    subprocess.run(command, cwd=tmp_path, check=True)
    done = subprocess.run([tmp_path / "a.out"], capture_output=True, text=True, timeout=100, check=False)
    assert (done.stdout, done.returncode) == ("passed\n", 0)
    shown = subprocess.check_output(["nm", "-D", "--defined-only", "libops.so"], cwd=tmp_path, text=True)
    assert all(line.split()[2].startswith("ops_") for line in shown.splitlines())


def test_a_machine_that_lacks_the_hardware_gets_an_error(tmp_path):
    assert export(tmp_path, PLAIN, "--target", "avx512", "--target", "sm_120") == 0
    library = ctypes.CDLL(tmp_path / "libops.so")
    library.ops_error.restype = ctypes.c_char_p
    data = (ctypes.c_float * 8)(3)

    def call(device):
        x, y = (dlpack.DLTensor(ctypes.addressof(data) + at, device, 0, 0, 2, 32, 1) for at in (0, 16))
        return library.ops_twice(ctypes.byref(x), ctypes.byref(y), None), library.ops_error()

    if "+avx512bw" in llvm.host_features():
        assert call(dlpack.CPU)[0] == 0 and data[4] == 6
    else:
        assert call(dlpack.CPU) == (
            2,
            b"twice: it needs a CPU with AVX-512; export it with a --target for this machine",
        )
    if not ow.accelerator_count():
        assert call(dlpack.CUDA)[0] in (2, 5) and b"CUDA" in library.ops_error()


def test_names_stay_text(tmp_path):
    source = (
        "import opwright as ow\n@ow.op(name='é */ \"%s??/\\n')\ndef f(int, größe: float):\n    assert int > 0, '\"%n'"
    )
    assert export(tmp_path, source + "\n    return int + größe") == 0
    subprocess.run(["cc", "-fsyntax-only", "-std=c99", "-pedantic", "-Werror", "ops.h"], cwd=tmp_path, check=True)


def test_the_header_and_the_errors_say_what_to_pass(tmp_path):
    assert export(tmp_path, PLAIN.replace("(x)", "(x, glob: ow.Const[str] = '*/é/*')")) == 0
    listed = (tmp_path / "ops.h").read_bytes().partition(b"glob=")[2].partition(b") ->")[0]
    library, data = ctypes.CDLL(tmp_path / "libops.so"), (ctypes.c_float * 8)(3)
    library.ops_error.restype = ctypes.c_char_p

    def call(lanes, bits):
        x = dlpack.DLTensor(ctypes.addressof(data), dlpack.CPU, 0, 0, 2, 32, lanes)
        y = dlpack.DLTensor(ctypes.addressof(data) + 16, dlpack.CPU, 0, 0, 2, bits, 1)
        return library.ops_twice(ctypes.byref(x), listed, ctypes.byref(y), None) and library.ops_error()

    assert call(1, 32) == 0 and data[4] == 6
    assert b"lanes 0" in call(0, 32) and call(1, 64).endswith(b"gives: float32[]")


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        (PLAIN.replace("ow.op", "ow.extern"), [], "twice is an extern op"),
        (PLAIN.replace("twice", "error"), [], "two functions would be named ops_error"),
        (PLAIN + "import functools\nEXAMPLES = [functools.partial(twice, 2.0)]", [], "in C is a 0-d tensor"),
        (PLAIN, ["--size", "...=3"], "are for one op"),
        (PLAIN, ["--target", "simulator"], "cannot link for 'simulator'"),
        (PLAIN, ["-o", "ops.py"], "ends in .so"),
    ],
)
def test_refusals(tmp_path, capsys, source, flags, message):
    assert export(tmp_path, source, *flags) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "libops.so").exists()


def test_a_header_written_by_hand_is_kept(tmp_path, capsys):
    (tmp_path / "ops.h").write_text("int mine;")
    assert export(tmp_path, PLAIN) == 1
    assert "would replace" in capsys.readouterr().err and (tmp_path / "ops.h").read_text() == "int mine;"


def test_a_missing_compiler_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert export(tmp_path, PLAIN) == 1
    assert "apt install gcc" in capsys.readouterr().err

"""Real engines, where the full TensorRT is installed."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensorrt_plugins import cases

import opwright.tensorrt

EXAMPLE = Path(__file__).parents[2] / "examples/tensorrt_scale_mul.py"

needs_tensorrt = pytest.mark.skipif(
    not (torch.cuda.is_available() and any(importlib.metadata.distributions(name="torch_tensorrt"))),
    reason="needs a GPU and Torch-TensorRT",
)


@needs_tensorrt
@pytest.mark.parametrize("flags", [[], ["--triton"]])
def test_the_example(flags):
    done = subprocess.run([sys.executable, EXAMPLE, *flags], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "300 runs" in done.stdout


@needs_tensorrt
@pytest.mark.parametrize("name", ["softmax", "top_k", "norm", "histogram", "cross_entropy", "keep_positive"])
def test_one_engine_serves_two_sizes(name):
    import torch_tensorrt

    def tensors(n):
        return tuple(torch.from_numpy(each).cuda() for each in cases.arrays(cases.calls(n)[name][1]))

    op, args, _ = cases.calls(37)[name]
    opwright.tensorrt.register(op)
    module = cases.module(lambda *given: op(*given, *args[len(given) :]))
    axis = {1 if name == "softmax" else 0: torch.export.Dim("n", min=2, max=len(tensors(37)[0]) * 40)}
    program = torch.export.export(module, tensors(37), dynamic_shapes=((axis,) * len(tensors(37)),))
    engine = torch_tensorrt.dynamo.compile(program, tensors(37), min_block_size=1, require_full_compilation=True)
    for n in (5, 37):
        torch.testing.assert_close(engine(*tensors(n)), module(*tensors(n)))


def test_without_tensorrt_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt.plugin", None)
    with pytest.raises(ImportError, match="pip install 'tensorrt>="):
        opwright.tensorrt.register(cases.norm)

"""An op inside a TensorRT engine: `python examples/tensorrt_scale_mul.py`.

It needs an NVIDIA GPU and Torch-TensorRT. `--triton` takes the op with a Triton kernel, whose plugin calls back.
"""

import argparse
import importlib.util
import sys

import torch

import opwright as ow
import opwright.tensorrt

RUNS = 300


@ow.op
def scale_mul(x, y, b: float = 0.2, a: int = 2):
    return x * y * a + b


class Model(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x, y):
        return self.op(x, x + y, b=0.5)


def main(op):
    import torch_tensorrt

    opwright.tensorrt.register(op)
    model, inputs = Model(op).eval(), [torch.randn(64, 64, device="cuda") for _ in range(2)]
    compiled = torch_tensorrt.compile(
        model, ir="dynamo", inputs=inputs, min_block_size=1, require_full_compilation=True
    )
    for _ in range(RUNS):
        x, y = (torch.randn(64, 64, device="cuda") for _ in range(2))
        torch.testing.assert_close(compiled(x, y), model(x, y))
    print(f"One engine holds the whole module, and agrees with eager PyTorch in {RUNS} runs.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triton", action="store_true")
    triton = parser.parse_args().triton
    if not (torch.cuda.is_available() and importlib.util.find_spec("torch_tensorrt")):
        sys.exit("This example needs an NVIDIA GPU and Torch-TensorRT: pip install torch-tensorrt")
    main(importlib.import_module("triton_scale_mul").scale_mul if triton else scale_mul)

"""The same ops called from JAX and from PyTorch: `python jax_host.py [--device cuda]`.

On a GPU the figures are the kernels' own times, from PyTorch's profiler, which sees both. On a CPU, whole calls.
"""

import argparse
import ctypes
import os
import sys
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import jax
import numpy as np
import programs
import torch
from speed import microseconds


def compare(title, from_jax, from_torch, gpu):
    """They take turns in runs of three, since the threads of one go on spinning for a while."""
    for found, wanted in zip(jax.tree.leaves(from_jax()), jax.tree.leaves(from_torch()), strict=True):
        np.testing.assert_allclose(np.asarray(found)[:64], wanted[:64].cpu(), rtol=1e-3, atol=1e-3)
    calls, rounds = (from_jax, from_torch), 2 if gpu else 40
    ours, theirs = np.min([[min(microseconds(f, gpu) for _ in range(3)) for f in calls] for _ in range(rounds)], axis=0)
    print(f"{title:24} JAX {ours:9.1f} us   PyTorch {theirs:9.1f} us   ratio {ours / theirs:.2f}", flush=True)


def measure(op, shapes, device):
    values = [np.random.default_rng(0).random(shape, np.float32) for shape in shapes]
    arrays = jax.device_put(values, jax.devices(device)[0])
    tensors = [torch.tensor(each, device=device, requires_grad=True) for each in values]
    forward, backward, detached = jax.jit(op), jax.jit(lambda f, seed: f(seed)), [each.detach() for each in tensors]
    compare(op.__name__, lambda: forward(*arrays).block_until_ready(), lambda: op(*detached), device == "cuda")
    pull_back, output = jax.jit(lambda *arrays: jax.vjp(op, *arrays)[1])(*arrays), op(*tensors)
    seeds = arrays[0] + 1, detached[0] + 1
    compare(
        f"{op.__name__}, backward",
        lambda: jax.block_until_ready(backward(pull_back, seeds[0])),
        lambda: torch.autograd.grad(output, tensors, seeds[1], retain_graph=True),
        device == "cuda",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    device = parser.parse_args().device
    for setting, value in ((-1, 2**31 - 1), (-4, 0), (-8, 1)):
        ctypes.CDLL(None).mallopt(setting, value)  # one heap that keeps freed memory, or page faults would be timed
    rows = (8192 if device == "cuda" else 512, 4096)
    cases = {programs.swiglu: [rows, rows], programs.rms_norm: [rows, rows[1:]], programs.recurrence: [rows, rows]}
    for op, shapes in cases.items():
        measure(op, shapes, device)
    x, jitted = jax.device_put(np.ones(8, np.float32), jax.devices(device)[0]), jax.jit(programs.add_one)
    for title, ours, theirs in (
        ("eager", programs.add_one, lambda x: x + 1),
        ("jit", jitted, jax.jit(lambda x: x + 1)),
    ):
        times = [
            min(microseconds(lambda f=f: f(x).block_until_ready(), False) for _ in range(300)) for f in (ours, theirs)
        ]
        print(f"tiny add_one, {title:10} op  {times[0]:9.1f} us   x + 1   {times[1]:9.1f} us")


if __name__ == "__main__":
    main()

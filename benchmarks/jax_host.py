"""The same ops called from JAX and from PyTorch: `python jax_host.py [--device cuda]`.

On a GPU the figures are the kernels' own times, from PyTorch's profiler, which sees both. On a CPU, whole calls.
"""

import argparse
import os
import sys
import time
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import jax
import numpy as np
import programs
import torch


def wall_time(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def kernel_time(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return sum(each.device_time_total for each in profile.key_averages()) / 1e6


def compare(title, from_jax, from_torch, clock, rounds):
    """They take turns in runs of three, since the threads of one go on spinning for a while."""
    for found, wanted in zip(jax.tree.leaves(from_jax()), jax.tree.leaves(from_torch()), strict=True):
        np.testing.assert_allclose(np.asarray(found)[:64], wanted[:64].cpu(), rtol=1e-3, atol=1e-3)
    times = [[min(clock(call) for _ in range(3)) for call in (from_jax, from_torch)] for _ in range(rounds)]
    ours, theirs = np.min(times, axis=0) * 1e6
    print(f"{title:24} JAX {ours:9.1f} us   PyTorch {theirs:9.1f} us   ratio {ours / theirs:.2f}", flush=True)


def measure(op, shapes, device, clock, rounds):
    values = [np.random.default_rng(0).random(shape, np.float32) for shape in shapes]
    arrays = jax.device_put(values, jax.devices(device)[0])
    tensors = [torch.tensor(each, device=device, requires_grad=True) for each in values]
    forward, backward, detached = jax.jit(op), jax.jit(lambda f, seed: f(seed)), [each.detach() for each in tensors]
    compare(op.__name__, lambda: forward(*arrays).block_until_ready(), lambda: op(*detached), clock, rounds)
    pull_back, output = jax.jit(lambda *arrays: jax.vjp(op, *arrays)[1])(*arrays), op(*tensors)
    seeds = arrays[0] + 1, detached[0] + 1
    compare(
        f"{op.__name__}, backward",
        lambda: jax.block_until_ready(backward(pull_back, seeds[0])),
        lambda: torch.autograd.grad(output, tensors, seeds[1], retain_graph=True),
        clock,
        rounds,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    device = parser.parse_args().device
    rows, clock, rounds = ((8192, 4096), kernel_time, 3) if device == "cuda" else ((512, 4096), wall_time, 40)
    cases = {programs.swiglu: [rows, rows], programs.rms_norm: [rows, rows[1:]], programs.recurrence: [rows, rows]}
    for op, shapes in cases.items():
        measure(op, shapes, device, clock, rounds)
    x, jitted = jax.device_put(np.ones(8, np.float32), jax.devices(device)[0]), jax.jit(programs.add_one)
    for title, ours, theirs in (
        ("eager", programs.add_one, lambda x: x + 1),
        ("jit", jitted, jax.jit(lambda x: x + 1)),
    ):
        times = [min(wall_time(lambda f=f: f(x).block_until_ready()) for _ in range(300)) * 1e6 for f in (ours, theirs)]
        print(f"tiny add_one, {title:10} op  {times[0]:9.1f} us   x + 1   {times[1]:9.1f} us")


if __name__ == "__main__":
    main()

"""How the time and the memory of the library's ops grow with ten times the batch, or ten times the row."""

import argparse
import fnmatch

import library_language_models
import speed
import suites
import torch


def allocated(call):
    """Bytes, of results and of scratch."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return sum(max(event.nbytes(), 0) for event in events)


def costs(case, gpu):
    """Of the forward, and the backward if there is one."""
    results = speed.arrays(case.op(*case.args))
    calls = [lambda: case.op(*case.args)]
    if speed.trained_arrays(case, case.args) and results[0].is_floating_point():
        calls.append(speed.backward(case, case.op, results[: case.seeded]))
        calls[1]()
    return speed.size(case.args), sum(speed.alternating_medians(calls, gpu)), sum(map(allocated, calls))


def cases(times, gpu):
    scale, dtype = (4, torch.bfloat16) if gpu else (1, torch.float32)
    found = suites.library(scale * times, dtype)
    for name in ("softmax", "layer_norm", "cross_entropy"):
        build = getattr(library_language_models, name)
        found[f"{name}/longer"] = lambda build=build: build(torch.randn(64 * scale, 100_003 * times, dtype=dtype))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["*"], help="names or patterns")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    gpu = options.device == "cuda"
    small, large = cases(1, gpu), cases(10, gpu)
    print("| Case | Inputs | Time | Memory |\n|---|---:|---:|---:|")
    for name in [name for pattern in options.cases for name in fnmatch.filter(small, pattern)]:
        measured = []
        for build in (small[name], large[name]):
            with torch.device(options.device):
                case = build()
            measured.append(costs(case, gpu))
        cells = [f"{after / before:.1f}" if before else "none" for before, after in zip(*measured, strict=True)]
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

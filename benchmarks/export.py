"""Times ops as nodes in ONNX Runtime against direct calls, with the same number of threads.

python benchmarks/export.py [--rounds 15]
"""

import argparse
import functools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import helper

from opwright.cli import main as opwright
from opwright.runtime import pool

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import programs

random = np.random.default_rng(0)
ROWS, WEIGHT = random.random((4096, 2048), np.float32), random.random(2048, np.float32)
EXAMPLES = [
    functools.partial(programs.swiglu, ROWS, ROWS + 1),
    functools.partial(programs.rms_norm, ROWS, WEIGHT),
    functools.partial(programs.softmax, ROWS),
    functools.partial(programs.recurrence, ROWS, ROWS + 1),
    functools.partial(programs.cross_entropy, ROWS, np.arange(4096) % 2048),
    functools.partial(programs.histogram, random.integers(0, 256, 1 << 23), bins=256),
]


def as_node(library, call):
    def value(name, array):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)

    feeds = {f"x{at}": each for at, each in enumerate(call.args)}
    name = call.func.__name__
    node = helper.make_node(name, list(feeds), ["y"], domain=f"opwright.{name}", **call.keywords)
    graph = helper.make_graph([node], "one", [value(*each) for each in feeds.items()], [value("y", call())])
    versions = [helper.make_opsetid("", 18), helper.make_opsetid(node.domain, 1)]
    model = helper.make_model(graph, opset_imports=versions, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(library)
    options.intra_op_num_threads = pool.thread_count()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its idle threads slow the direct call
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, feeds)[0]


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/ops.so"
        if opwright(["export", __file__, "--to", "onnxruntime", "-o", library]):
            sys.exit(1)
        print(f"\nThe least of {rounds} alternating calls, on {pool.thread_count()} threads")
        print("| Op | Shape | Direct, ms | ONNX Runtime, ms | Ratio |\n|---|---|--:|--:|--:|")
        for example in EXAMPLES:
            # The second shape is one that the library was not tuned for.
            other = [
                each[..., : each.shape[-1] // 5].copy() if each.dtype.kind == "f" else each % 256
                for each in example.args
            ]
            for args in (example.args, other) if example.args[0].ndim > 1 else [example.args]:
                call = functools.partial(example.func, *args, **example.keywords)
                node = as_node(library, call)
                np.testing.assert_allclose(node(), call(), rtol=1e-4)
                direct, hosted = np.min([(seconds(call), seconds(node)) for _ in range(rounds)], axis=0) * 1e3
                print(
                    f"| {call.func.__name__} | {args[0].shape} | {direct:.2f} | {hosted:.2f} | {hosted / direct:.2f} |"
                )


if __name__ == "__main__":
    main()

"""Times whole models in the graph engine beside eager PyTorch, torch.compile and ONNX Runtime, as Markdown tables.

The weights are random, so nothing is downloaded. Each contender has a process of its own, with empty kernel caches.
"""

import argparse
import contextlib
import gc
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers

import opwright.torch
from opwright import runtime as rt

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from finetune_llama import swap_ops

MODELS = ("MiniLM", "Llama")
PEERS = {"cpu": ("Eager", "torch.compile", "ONNX Runtime"), "cuda": ("Eager", "torch.compile", "reduce-overhead")}
TRACING = "Tracing alone"  # what every backend of torch.compile waits for
BATCHES = {"cpu": (1, 8), "cuda": (1, 32)}
DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}
TOLERANCES = {"cpu": 1e-4, "cuda": 5e-2}  # relative, in the Euclidean norm
VOCABULARY, LENGTH, TURN_SECONDS = 8192, 128, 0.15


class MiniLM(torch.nn.Module):
    """The layers of all-MiniLM-L6-v2."""

    def __init__(self, layers):
        super().__init__()
        sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12}
        config = transformers.BertConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, **sizes)
        self.model = transformers.BertModel(config, add_pooling_layer=False)

    def forward(self, tokens, mask):
        return self.model(input_ids=tokens, attention_mask=mask).last_hidden_state


class Llama(torch.nn.Module):
    """The layers of SmolLM2-135M, with grouped-query attention."""

    def __init__(self, layers):
        super().__init__()
        sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
        config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, **sizes)
        self.model = transformers.LlamaForCausalLM(config)

    def forward(self, tokens, mask):
        return self.model(input_ids=tokens, attention_mask=mask, use_cache=False).logits


class Contender:
    def __init__(self, name, model, options):
        torch.manual_seed(0)
        self.name, self.device, self.exported = name, options.device, None
        self.module = globals()[model](options.layers).eval().to(self.device, DTYPES[self.device])
        if name == "opwright" and model == "Llama":  # the peers cannot see into our ops, so they get the stock model
            swap_ops(self.module.model)

    def prepare(self, batch):
        """The result, and the seconds that it took to compile and get it."""
        self.call = None
        torch.compiler.reset()
        gc.collect()
        tokens = torch.randint(VOCABULARY, (batch, LENGTH), generator=torch.Generator().manual_seed(batch))
        mask = (torch.arange(LENGTH) < LENGTH - 5 - torch.arange(batch)[:, None]).long()  # each row has padding
        inputs, start = (tokens.to(self.device), mask.to(self.device)), time.perf_counter()
        if self.name == "opwright":
            function = opwright.torch.compile(self.module, inputs=list(inputs), require_full_compilation=True)
        elif self.name == "ONNX Runtime":
            function = self.onnx_runtime(batch)
        elif self.name == TRACING:
            function = torch.compile(self.module, dynamic=False, backend="aot_eager")
        elif self.name == "Eager":
            function = self.module
        else:
            function = torch.compile(self.module, dynamic=False, mode=None if "." in self.name else self.name)
        self.call = lambda: function(*inputs)
        self.call()
        self.wait()
        seconds = time.perf_counter() - start
        for _ in range(2 * (self.device == "cuda")):  # CUDA graphs start late
            self.call()
        return torch.as_tensor(self.call()).float().cpu().numpy(), seconds

    def onnx_runtime(self, batch):
        import onnxruntime

        if self.exported is None:
            example = torch.zeros(2, LENGTH, dtype=torch.long), torch.ones(2, LENGTH, dtype=torch.long)
            program = torch.onnx.export(self.module, example, dynamic_shapes=[{0: "batch"}] * 2, verbose=False)
            self.exported = program.model_proto.SerializeToString()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_free_dimension_override_by_name("batch", batch)
        session = onnxruntime.InferenceSession(self.exported, options, ["CPUExecutionProvider"])
        return lambda tokens, mask: session.run(None, {"tokens": tokens.numpy(), "mask": mask.numpy()})[0]

    def wait(self):
        if self.device == "cuda":
            torch.cuda.synchronize()

    def turn(self):
        """The milliseconds of some calls, each waited for."""
        times = []
        while len(times) < 2 or sum(times) < TURN_SECONDS * 1e3:
            start = time.perf_counter()
            self.call()
            self.wait()
            times.append((time.perf_counter() - start) * 1e3)
        time.sleep(0.05)  # for its threads to stop spinning
        return times

    def peak(self):
        """The MiB that a call holds beyond the weights: the most of PyTorch's allocator, plus the most of ours."""
        device = rt.cuda() if self.device == "cuda" else rt.host()
        gc.collect()  # tracing leaves cycles, which may hold earlier results
        device.trim()
        ours, allocate = [device.allocated], device.driver.allocate
        with mock.patch.object(
            device.driver, "allocate", lambda *args: ours.append(device.allocated) or allocate(*args)
        ):
            return (self.pytorchs_peak() + max(ours)) / 2**20

    def pytorchs_peak(self):
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            self.call()
            return torch.cuda.max_memory_allocated() - sum(each.nbytes for each in self.module.parameters())
        with torch.profiler.profile(profile_memory=True) as profile:
            self.call()
        events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return max(itertools.accumulate((each.nbytes() for each in events if each.name() == "[memory]"), initial=0))

    def profile(self):
        with rt.profile() as profile:
            self.call()
            self.wait()
        return str(profile)


def serve(method, *args):
    """In a contender's process."""
    if method == "start":
        folder, *args = args
        for variable in ("OPWRIGHT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
            os.environ[variable] = tempfile.mkdtemp(dir=folder)
        os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(dir=folder)  # Inductor's precompiled headers
        torch.set_grad_enabled(False)
        serve.contender = Contender(*args)
        return None
    return getattr(serve.contender, method)(*args)


def race(model, names, options):
    """For each batch size, each contender's median milliseconds, its seconds of compiling and its peak memory."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        everyone = names + [TRACING] * ("torch.compile" in names)
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in everyone}
        for started in [workers[name].submit(serve, "start", folder, name, model, options) for name in everyone]:
            started.result()

        def ask(name, *message):
            return workers[name].submit(serve, *message).result()

        for batch in BATCHES[options.device]:
            results, seconds, samples = {}, {}, {name: [] for name in names}
            timed = [name for name in names if batch == 1 and name in ("torch.compile", "opwright")]
            together = {name: workers[name].submit(serve, "prepare", batch) for name in names if name not in timed}
            wait(together.values())
            for name in names:
                results[name], seconds[name] = ask(name, "prepare", batch) if name in timed else together[name].result()
                error = np.linalg.norm(results[name] - results["Eager"]) / np.linalg.norm(results["Eager"])
                if not error <= TOLERANCES[options.device]:
                    sys.exit(f"{name} differs from eager PyTorch by {error:.1e} on {model} at batch {batch}")
            if batch == 1 and TRACING in workers:
                seconds[TRACING] = ask(TRACING, "prepare", batch)[1]
            for _, name in itertools.product(range(options.rounds), names):
                samples[name] += ask(name, "turn")
            if options.profile:
                print(f"{model}, batch {batch}\n{ask('opwright', 'profile')}\n")
            times = {name: statistics.median(each) for name, each in samples.items()}
            yield batch, times, seconds, {name: ask(name, "peak") for name in ("Eager", "opwright")}


def table(head, rows):
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    print("", lines[0], "|---|" + "---:|" * (len(head) - 1), *lines[1:], sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=PEERS, default="cpu")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--without", nargs="+", choices=[*PEERS["cpu"][1:], PEERS["cuda"][2]], default=[])
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--profile", action="store_true", help="also print the time of each of our kernels")
    options = parser.parse_args()
    peers = [name for name in PEERS[options.device] if name not in options.without]
    speed, compiling, memory = [], [], []
    for model in options.models:
        for batch, times, seconds, peaks in race(model, [*peers, "opwright"], options):
            ours, case = times["opwright"], [model, str(batch)]
            cells = [cell for name in peers for cell in (f"{times[name]:.2f}", f"{times[name] / ours:.2f}")]
            speed.append([*case, f"{ours:.2f}", *cells])
            memory.append(case + compared(peaks["opwright"], peaks["Eager"]))
            if batch == 1 and "torch.compile" in peers:  # later ones find the caches warm
                both, tracing = (seconds["opwright"], seconds["torch.compile"]), seconds[TRACING]
                compiling.append([model, *compared(*both), f"{tracing:.1f}"])

    place = torch.cuda.get_device_name() if options.device == "cuda" else f"{torch.get_num_threads()} threads"
    print(f"{place}, PyTorch {torch.__version__}, {DTYPES[options.device]}, {options.layers} layers, length {LENGTH}")
    table(["Model", "Batch", "opwright (ms)", *[cell for name in peers for cell in (name, "Ratio")]], speed)
    if compiling:
        table(["Cold compile", "opwright (s)", "Inductor", "Ratio", TRACING], compiling)
    table(["Peak memory", "Batch", "opwright (MiB)", "Eager", "Ratio"], memory)


def compared(ours, theirs):
    return [f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}"]


if __name__ == "__main__":
    main()

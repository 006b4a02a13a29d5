"""`opwright export --to onnxruntime`, and the nodes that `torch.onnx.export` writes."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import programs
import pytest
import torch
from checks import assert_close, normal
from export import sample
from huggingface_hub import snapshot_download
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, RuntimeException

import opwright as ow
from opwright.cli import main

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
OPS = """
from export.sample import *

EXAMPLES = [*EXAMPLES[:3], EXAMPLES[4], functools.partial(activate, normal(3), 2)]
EXAMPLES += [functools.partial(programs.layer_norm, normal(64, 384), normal(384), normal(384))]
"""
ALONE = """
import sys
sys.modules.update(torch=None, opwright=None)
import numpy as np, onnxruntime
options = onnxruntime.SessionOptions()
options.register_custom_ops_library(sys.argv[1])
np.save("out", onnxruntime.InferenceSession("model.onnx", options).run(None, {"ids": np.load("ids.npy")})[0])
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    (folder / "ops.py").write_text(OPS)
    assert main(["export", str(folder / "ops.py"), "--to", "onnxruntime", "-o", str(folder / "ops.so")]) == 0
    return str(folder / "ops.so")


def run(library, model, *arrays):
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(library)
    options.intra_op_num_threads = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return tuple(session.run(None, {each.name: x for each, x in zip(session.get_inputs(), arrays, strict=True)}))


def by_hand(name, arrays, result, **attributes):
    def value(name, dtype):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)

    inputs = [value(f"x{at}", each.dtype) for at, each in enumerate(arrays)]
    node = helper.make_node(name, [each.name for each in inputs], ["y"], domain=f"opwright.{name}", **attributes)
    versions = [helper.make_opsetid("", 18), helper.make_opsetid(node.domain, 1)]
    graph = helper.make_graph([node], "one", inputs, [value("y", result)])
    return helper.make_model(graph, opset_imports=versions, ir_version=10)


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_each_call_is_one_node_that_takes_any_size(library):
    def forward(x):
        wide = sample.activate(x.double(), x[0].double(), ow.exp, shift=1 / 3)
        return wide, sample.activate(x, 2), *sample.leading(x, x.shape[0] + 1, 3)

    sizes = ({0: torch.export.Dim("rows"), 1: torch.export.Dim("n")},)
    model = torch.onnx.export(Module(forward).eval(), (torch.ones(3, 9),), dynamic_shapes=sizes).model_proto
    onnx.checker.check_model(model)
    nodes = [each for each in model.graph.node if each.domain == f"opwright.{each.op_type}"]
    assert [each.op_type for each in nodes] == ["activate", "activate", "leading"]
    attributes = {each.name: helper.get_attribute_value(each) for each in nodes[0].attribute}
    assert (attributes["function"], attributes["shift"]) == (b"ow.exp", np.float32(1 / 3))
    assert attributes["shift.float64"] == np.float64(1 / 3).view(np.int64)
    assert [each.dim_param for each in model.graph.output[0].type.tensor_type.shape.dim] == ["rows", "n"]
    for x in (normal(1, 1), normal(5, 7), normal(4, 0), normal(200, 3001)):
        assert_close(run(library, model, x), tuple(each.numpy() for each in forward(torch.from_numpy(x))))


def test_numbers_that_come_from_sizes_follow_them(library):
    def forward(x):
        n = x.shape[0]
        return sample.activate(x, x, shift=n**-0.5), sample.activate(x, x, shift=n), sample.activate(x, n, shift=1 / n)

    sizes = ({0: torch.export.Dim.DYNAMIC},)
    model = torch.onnx.export(Module(forward).eval(), (torch.ones(3),), dynamic_shapes=sizes).model_proto
    assert_close(run(library, model, normal(16)), forward(normal(16)))


def test_a_node_written_by_hand_has_the_defaults(library):
    x, y = normal(2, 1, 3, 1), normal(4, 1, 5)
    assert_close(run(library, by_hand("activate", [x, y], "float32"), x, y), (np.tanh(x) * y + 0.1,))


@pytest.mark.parametrize(
    ("name", "arrays", "result", "attributes", "message"),
    [
        ("histogram", [np.arange(1 << 20)], "int64", {"bins": 9}, "histogram: .*programs.py, line"),
        ("histogram", [np.arange(4)], "int64", {}, "bins=None"),
        ("histogram", [np.arange(4)], "int64", {"bins": -1}, "do not fit"),
        ("histogram", [np.arange(4)], "int64", {"bins": 4, "opwright.fingerprint": "0"}, "different versions"),
        ("layer_norm", [normal(2, 8), normal(8), normal(9)], "float32", {}, r"bias=float32\[9\]"),
        ("activate", [normal(2), normal(3)], "float32", {}, "do not fit"),
        ("activate", [normal(2), normal(2)], "uint8", {}, "but the model says"),
        ("activate", [normal(2), normal(2)], "float32", {"function": "ow.sin"}, "exported only for"),
        ("activate", [normal(2), np.array(["a"], object)], "float32", {}, "not supported"),
    ],
)
def test_a_bad_node_is_an_error(library, name, arrays, result, attributes, message):
    with pytest.raises((InvalidArgument, RuntimeException), match=message):
        run(library, by_hand(name, arrays, result, **attributes), *arrays)


def test_what_mutates_is_refused(tmp_path, capsys):
    assert main(["export", f"{programs.__file__}:adamw", "--to", "onnxruntime", "-o", str(tmp_path / "ops.so")]) == 1
    assert "adamw mutates" in capsys.readouterr().err

    def forward(x):
        programs.adamw(p := x + 1, x, x + 2, x + 3, 1, 0.1)
        return p

    with pytest.raises(torch.onnx.OnnxExporterError, match="adamw mutates"):
        torch.onnx.export(Module(forward).eval(), (torch.ones(3),))


def test_a_pretrained_model_runs_without_opwright_or_pytorch(library, tmp_path):
    import transformers

    try:
        folder = snapshot_download(MODEL, allow_patterns=["config.json", "tokenizer*", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{MODEL} is not in the cache and cannot be downloaded: {error}")
    model = transformers.AutoModel.from_pretrained(folder, num_hidden_layers=2).eval()  # of 6, to export sooner
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(["a cat sits here", "the rain is cold", "we ship no glue"], return_tensors="pt").input_ids
    want = model(ids).last_hidden_state.detach().numpy()
    for norm in [each for each in model.modules() if isinstance(each, torch.nn.LayerNorm)]:
        norm.forward = lambda x, norm=norm: programs.layer_norm(x, norm.weight, norm.bias, norm.eps)
    options = {"input_names": ["ids"], "dynamic_shapes": ({0: "batch", 1: "length"},), "optimize": False}
    exported = torch.onnx.export(model, (torch.ones(2, 9, dtype=torch.int64),), tmp_path / "model.onnx", **options)
    assert [each.op_type for each in exported.model.graph if each.domain] == ["layer_norm"] * 5
    np.save(tmp_path / "ids", ids)
    subprocess.run([sys.executable, "-c", ALONE, library], cwd=tmp_path, check=True)
    assert_close(np.load(tmp_path / "out.npy"), want, tolerance=1e-4)

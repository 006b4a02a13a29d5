"""Packages in sessions, saved models, and prebuilt kernels."""

import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import programs
import pytest
from package import sample_ops
from package.forging import archive, members_of, mutated

import opwright as ow
from opwright import dtypes, standard
from opwright.call import prebuilt, targets
from opwright.call.invocation import Invocation
from opwright.call.specialise import specialise
from opwright.cli import main
from opwright.package import PackageError, write_package

SAMPLE = Path(__file__).parents[1] / "samples/model-1.owmodel"
X = np.float32([[1, -2, 3, 0], [-1, -4, 2, 5]])
GAIN = 2


def loaded(forward, dtype=ow.float32, **options):
    return ow.InferenceSession(**options).load(ow.Graph("test", forward, [ow.TensorType(dtype, ["rows", 4])]))


def assert_is_the_sample(model):
    kept, sums = model.execute(X)
    np.testing.assert_array_equal(kept, np.array([2, 4, 1, 3, 6]) * 1j, strict=True)
    np.testing.assert_array_equal(sums, np.float32([[34, 12]] * 2), strict=True)


def test_the_sample_model_of_format_1(tmp_path):
    assert_is_the_sample(model := ow.InferenceSession().load(SAMPLE))
    model.save(tmp_path / "again")
    assert_is_the_sample(ow.InferenceSession().load(str(tmp_path / "again")))


def test_a_model_reopens(target, tmp_path):
    loaded(sample_ops.model).save(tmp_path / "model")
    assert_is_the_sample(ow.InferenceSession().load(tmp_path / "model"))


def test_a_model_from_the_cpu_opens_on_a_gpu_and_back(tmp_path):
    if not ow.accelerator_count():
        pytest.skip("there is no GPU")
    model = ow.InferenceSession([ow.Accelerator()]).load(SAMPLE)
    assert model.execute(ow.Tensor.from_numpy(X).to(model.device))[1].to_numpy().tolist() == [[34, 12]] * 2
    model.save(tmp_path / "again", kernels=True)
    assert_is_the_sample(ow.InferenceSession().load(tmp_path / "again"))
    source = f"""if True:
        import numpy as np, opwright as ow
        model = ow.InferenceSession([ow.Accelerator()], trust_kernels=True).load("again")
        x = ow.Tensor.from_numpy(np.float32({X.tolist()})).to(model.device)
        print(model.execute(x)[1].to_numpy().tolist() == [[34, 12]] * 2, ow.cache_info().compiled)
    """
    empty_cache = os.environ | {"OPWRIGHT_CACHE_DIR": str(tmp_path / "cache")}
    assert subprocess.check_output([sys.executable, "-c", source], cwd=tmp_path, env=empty_cache) == b"True 0\n"


def test_every_standard_op_can_be_stored(tmp_path):
    ops = {name: each for name, each in vars(standard).items() if isinstance(each, type(programs.add_one))}
    write_package(tmp_path / "all", ops | {"gather": standard.gather(1), "concatenate": standard.concatenate(0)})
    assert len(ow.InferenceSession(custom_extensions=[tmp_path / "all"]).custom_ops) == len(ops) + 2 > 10


def test_tied_weights_are_stored_once_and_narrow_ones_as_they_are(tmp_path):
    weight = np.arange(4000).reshape(4, 1000).astype(dtypes.to_numpy(ow.bfloat16))
    tied = ow.Tensor.from_numpy(weight)
    model = loaded(lambda x: [ow.ops.constant(tied), ow.ops.constant(tied).T], ow.bfloat16)
    model.save(tmp_path / "model")
    assert weight.nbytes < (tmp_path / "model").stat().st_size < 1.2 * weight.nbytes
    outputs = ow.InferenceSession().load(tmp_path / "model").execute(X.astype(weight.dtype))
    assert [each.tobytes() for each in outputs] == [weight.tobytes(), weight.T.tobytes()]


def test_one_graph_takes_the_ops_of_each_session(tmp_path):
    graph = ow.Graph("test", lambda x: ow.ops.custom("f", [x]), [ow.TensorType(ow.float32, [2, 4])])
    for op in (programs.add_one, programs.softmax):
        write_package(tmp_path / "ops", {"f": op})
        session = ow.InferenceSession(custom_extensions=[tmp_path / "ops", programs.swiglu])
        np.testing.assert_allclose(session.load(graph).execute(X)[0], op(X), rtol=1e-6)
    with pytest.raises(ValueError, match=r"no custom op 'f'.*'swiglu'"):
        ow.InferenceSession(custom_extensions=[programs.swiglu]).load(graph)
    with pytest.raises(ValueError, match="not a model; packages go to custom_extensions"):
        session.load(tmp_path / "ops")


def test_what_would_not_be_the_model_is_not_saved(tmp_path, monkeypatch):
    with pytest.raises(PackageError, match="extern op"):
        loaded(ow.extern(lambda x: np.sin(x))).save(tmp_path / "model")
    model = loaded(ow.op(lambda x: x * GAIN, name="amplify"))
    monkeypatch.setitem(globals(), "GAIN", 3)
    with pytest.raises(PackageError, match="amplify has changed since test was loaded"):
        model.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def forged(path, program):
    path.write_bytes(archive((members_of(SAMPLE) | {"program.json": program}).items()))
    return path


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (lambda call: [["slice", [[0, 0]], 1, 2, 3, 1]], "out of range"),
        (lambda call: [["reshape", [[0, 0]], "rows", 5]], "cannot reshape"),
        (lambda call: [["product", [[0, 0], [0, 1]]]], "a result of an earlier node"),
        (lambda call: [["constant", [], "absent"]], "in the place of a node"),
        (lambda call: [["input", [], "y", "int8", ["_1"]]], "the shape of an input"),
        (lambda call: [["broadcast", [[0, 0]], "__import__('os')", "rows", 4]], "is not a size"),
        (lambda call: [call], "two sizes named"),
    ],
)
def test_a_wrong_node_is_refused(tmp_path, nodes, message):
    program = members_of(SAMPLE)["program.json"]
    program["nodes"] += nodes(next(each for each in program["nodes"] if each[0] == "call" and each[-1]))
    with pytest.raises(PackageError, match=message):
        ow.InferenceSession().load(forged(tmp_path / "model", program))


def test_random_changes_to_the_graph(tmp_path):
    chance, program, refused = random.Random(0), members_of(SAMPLE)["program.json"], 0
    for _ in range(100):
        try:
            model = ow.InferenceSession().load(
                forged(tmp_path / "model", program | {"nodes": mutated(program["nodes"], chance)})
            )
            assert len(model.output_types) == 2
        except PackageError:
            refused += 1
    assert 0 < refused < 100


def test_a_transposed_constant_needs_the_same_kernels_after_saving(tmp_path):
    model = ow.InferenceSession().load(ow.Graph("g", lambda x: x * np.eye(3, 20).T, [ow.TensorType(ow.int8, [3])]))
    model.save(tmp_path / "model")
    ours, theirs = (each._program.kernels() for each in (model, ow.InferenceSession().load(tmp_path / "model")))
    assert [each[1:] for each in ours] == [each[1:] for each in theirs] != []


def test_a_gpu_finds_only_the_kernels_for_its_architecture(tmp_path, monkeypatch):
    monkeypatch.setattr(prebuilt, "_offered", {})
    call = Invocation(programs.add_one, [X], {})
    wanted = call.program.function, specialise(call.program.function, list(call.views.values()), b"", gpu=True)
    write_package(tmp_path / "ops", {}, [(*wanted, targets.named(each)) for each in ("sm_80", "sm_90")])
    ow.InferenceSession(custom_extensions=[tmp_path / "ops"], trust_kernels=True)
    assert b".target sm_80" in prebuilt.find(*wanted, targets.named("sm_80"))[0].binary
    assert prebuilt.find(*wanted, targets.named("sm_86")) is None


START = """
import numpy as np, opwright as ow
def compiled(run):
    before = ow.cache_info().compiled
    print(run().tolist(), ow.cache_info().compiled - before)
table, x = np.arange(20, dtype=np.float32), np.float32([[1, -2, 3, 0], [-1, -4, 2, 5]])
pick = ow.InferenceSession(custom_extensions=["ops.owpkg"]).custom_ops["pick"]
compiled(lambda: pick(table, np.int8([3, 4])))
session = ow.InferenceSession(custom_extensions=["ops.owpkg", "foreign.owpkg"], trust_kernels=True)
compiled(lambda: session.custom_ops["pick"](table, np.int64([5, 6, 7])))
compiled(lambda: session.custom_ops["pick"](table, np.int32([5])))
compiled(lambda: session.custom_ops["other"](table[:2]))
compiled(lambda: session.load("model").execute(x)[1])
try:
    session.custom_ops["pick"](table, np.int64([5, 20]))
except IndexError as error:
    print(str(error).splitlines()[1].strip())
"""
KERNELS = """import functools, numpy as np, opwright as ow
pick = ow.op("n, ... -> ...")(lambda table, at: table[at])
other = ow.op(lambda x: -x)
EXAMPLES = [functools.partial(pick, np.ones(30, np.float32), np.zeros(2, kind)) for kind in (np.int8, np.int64)]
EXAMPLES += [functools.partial(other, np.ones(2, np.float32))]
"""


def test_a_new_process_uses_the_kernels_that_are_trusted_and_fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    foreign = "aarch64" if os.uname().machine == "x86_64" else "avx2"
    for name, op, machines in [("ops", "pick", ["cpu", "sm_90"]), ("foreign", "other", [foreign, "sm_80"])]:
        Path("kernels.py").write_text(f"{KERNELS}__all__ = [{op!r}]")
        assert main(["package", "kernels.py", "-o", f"{name}.owpkg", *[f"--target={each}" for each in machines]]) == 0
    assert_is_the_sample(model := loaded(sample_ops.model))
    model.save("model", kernels=True)
    for name in ("model", "ops.owpkg"):
        assert not any(os.fsencode(each) in Path(name).read_bytes() for each in (tmp_path, Path(__file__).parents[2]))
    environment = os.environ | {"OPWRIGHT_CACHE_DIR": str(tmp_path / "empty")}
    done = subprocess.run([sys.executable, "-c", START], env=environment, capture_output=True, text=True, check=False)
    assert done.stdout.splitlines() == [
        "[3.0, 4.0] 1",  # not trusted
        "[5.0, 6.0, 7.0] 0",
        "[5.0] 1",  # another dtype
        "[-0.0, -1.0] 1",  # another machine
        "[[34.0, 12.0], [34.0, 12.0]] 0",
        'File "kernels.py", line 2',
    ], done.stderr

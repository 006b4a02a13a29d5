"""The file that holds a package: what comes back, and what is refused."""

import errno
import json
import os
import random
import re
import zipfile
from pathlib import Path

import numpy as np
import programs
import pytest
import safetensors.numpy
from package.forging import archive, members_of, mutated, sealed, with_changed_bytes

import opwright as ow
from opwright import dtypes
from opwright.call.invocation import Invocation
from opwright.package import Extensions, PackageError, container, reader, syntax, write_package

EMPTY = ("program.json", {"kind": "package", "ops": {}, "table": []})
SAMPLE = Path(__file__).parents[1] / "samples/package-1.owpkg"
MANUAL = Path(__file__).parents[2] / "docs/packages.md"


@pytest.fixture
def path(tmp_path):
    write_package(tmp_path / "ops.owpkg", {"add_one": programs.add_one})
    return tmp_path / "ops.owpkg"


def test_weights_of_every_dtype_and_layout(path):
    bits = np.random.default_rng(0).integers(0, 256, (3, 32), np.uint8)
    weights = {name: bits.view(dtypes.to_numpy(dtype))[::-1].T for name, dtype in dtypes.ALL.items()}
    weights["bool"] = bits > 100
    weights |= {f"{name} 0-d": each[0, 0, ...] for name, each in weights.items()}
    weights |= {f"{name} empty": each.ravel()[:0] for name, each in weights.items()}
    container.write(path, container.Contents({"kind": "model"}, weights))

    def facts(arrays):
        return {name: (each.dtype, each.shape, each.tobytes()) for name, each in arrays.items()}

    assert facts(container.read(path, "model").weights) == facts(weights)


def test_the_records_of_a_file_past_4_gib(path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    container.write(path, container.Contents({"kind": "model"}, {"w": np.arange(3)}, {"k": np.zeros(9, np.uint8)}))
    monkeypatch.undo()
    assert b"PK\x06\x06" in path.read_bytes()
    assert container.read(path, "model").weights["w"].tolist() == [0, 1, 2]


def test_every_truncation_and_every_changed_byte_is_refused(path):
    data = path.read_bytes()
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(PackageError, match=r"ops\.owpkg cannot be loaded"):
                Extensions(path)


def with_table(*rows):
    return archive([("program.json", {"kind": "package", "ops": {}, "table": rows})])


def with_body(*statements):
    tree = ["FunctionDef", 1, "f", ["arguments", [], [], None, [], [], None, []], statements, []]
    return with_table(["function", "f.py", 1, [""], tree, {}, {}])


def with_weights(header, data):
    text = json.dumps({"w": header}).encode()
    return archive([EMPTY, ("weights.safetensors", len(text).to_bytes(8, "little") + text + data)])


REFUSED = [
    ("truncated", lambda: archive([EMPTY])[:-1]),
    ("checksum is wrong", lambda: archive([EMPTY]).replace(b"ops", b"ups")),
    ("format 2, and this opwright reads 1; upgrade", lambda: archive([("other", b"")], version=2)),
    ("unsafe path '../program.json'", lambda: archive([EMPTY, ("../program.json", b"")])),
    ("unsafe path '/tmp/x'", lambda: archive([EMPTY, ("/tmp/x", b"")])),
    ("unsafe path", lambda: sealed(archive([("program.json.x", b"")]).replace(b"n.x", b"n\0x"))),
    ("a member twice", lambda: archive([EMPTY, EMPTY])),
    ("lacks program.json", lambda: archive([])),
    ("compressed", lambda: archive([("program.json", bytes(1 << 24))], compression=zipfile.ZIP_DEFLATED)),
    ("directory is too large", lambda: archive([(f"{each:0500}", b"") for each in range(300)])),
    ("not that of its members", lambda: sealed(bytes(5000) + archive([EMPTY]))),
    ("past the limit of 8,388,608", lambda: archive([("program.json", bytes(9 << 20))])),
    ("nests more than 200 deep", lambda: archive([("program.json", b"[" * 10**6)])),
    ("Expecting|Unterminated|Extra", lambda: archive([("program.json", b'"\\' * 10**6)])),
    ("not a package", lambda: archive([("program.json", {"kind": "model"})])),
    ("at most 10000", lambda: with_table(*[["object", "o", {}]] * 10_001)),
    (
        "more than 1000000 values",
        lambda: with_table(["object", "o", {}], *[["partial", ["row", k], [["row", k]], {}] for k in range(99)]),
    ),
    ("contains itself", lambda: with_table(["partial", ["row", 0], [], {}])),
    ("'builtins.eval', which is not", lambda: with_table(["partial", ["library", "builtins.eval"], [], {}])),
    ("'numpy.load', which is not", lambda: with_table(["object", "np", {"exp": ["library", "numpy.load"]}])),
    ("valid identifiers", lambda: with_table(["namedtuple", "a; import os", [], []])),
    ("not bool", lambda: with_table(["array", "bool", [1], "02"])),
    ("'break' outside loop", lambda: with_body(["Break", 1])),
    ("on no line", lambda: with_body(["Pass", 2])),
    ("place of `stmt`", lambda: with_body(["Import", 1, ["os"]])),
    ("place of `name`", lambda: with_body(["Expr", 1, ["Name", 1, "a b"]])),
    ("deserializing", lambda: with_weights({"dtype": "F32", "shape": [2**40], "data_offsets": [0, 4]}, bytes(4))),
    ("no dtype F8_E8M0", lambda: with_weights({"dtype": "F8_E8M0", "shape": [1], "data_offsets": [0, 1]}, bytes(1))),
]


@pytest.mark.parametrize(("message", "make"), REFUSED, ids=[message for message, _ in REFUSED])
def test_a_bad_file_is_refused(path, message, make):
    path.write_bytes(make())
    with pytest.raises(PackageError, match=message):
        Extensions(path)


def test_what_is_not_a_file_is_refused_without_reading(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for each in (tmp_path / "pipe", tmp_path):
        with pytest.raises(PackageError, match="not a regular file"):
            Extensions([each])
        with pytest.raises(PackageError, match="other than a file"):
            write_package(each, {})


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*ops\.owpkg"):
        write_package(path, {"swiglu": programs.swiglu})
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_a_write_keeps_a_link_and_the_permissions(path):
    path.chmod(0o600)
    (link := path.with_name("link")).symlink_to(path)
    write_package(link, {"swiglu": programs.swiglu})
    assert (list(Extensions(path).ops), path.stat().st_mode & 0o777) == (["swiglu"], 0o600)


def test_names_across_packages(path):
    write_package(other := path.with_name("other.owpkg"), {"swiglu": programs.swiglu})
    with pytest.raises(PackageError, match=r"no custom op 'add'\. The known ones are: 'add_one', 'swiglu'"):
        Extensions([path, other, str(path)]).find("add")
    with pytest.raises(KeyError, match="known ones are: 'add_one'"):
        Extensions([path]).ops["add"]
    with pytest.raises(TypeError, match="custom_extensions lists paths"):
        Extensions([len])
    write_package(other, {"add_one": programs.swiglu})
    with pytest.raises(PackageError, match=r"both .*ops\.owpkg and .*other\.owpkg define the op 'add_one'"):
        Extensions([path, other])


def test_the_sample_package_of_format_1():
    ops, x = Extensions(SAMPLE).ops, np.array([[1.0, -2.0, 3.0]])
    np.testing.assert_array_equal(ops["add_one"](x.astype(np.int8)), np.int8([[2, -1, 4]]), strict=True)
    np.testing.assert_array_equal(ops["statements"](x, 2), [[2, -1, 18]])
    np.testing.assert_array_equal(ops["values"](x), [[23, 38, 103]])


def opened(path, data):
    """Whether the file loads. Then each of its ops must lower, or say why it cannot."""
    path.write_bytes(data)
    try:
        ops = Extensions(path).ops
    except PackageError:
        return False
    for op in ops.values():
        arguments = [np.ones((2, 3)), *[2] * (op.__name__ == "statements")]
        try:
            Invocation(op, arguments, {}).program  # noqa: B018
        except ow.CompileError:
            pass
        except (TypeError, ValueError) as error:
            assert str(error).startswith(op.__name__)
    return True


def test_random_changes_with_the_checksum_made_right(path):
    chance, program = random.Random(0), members_of(SAMPLE)["program.json"]
    weights = safetensors.numpy.save({"a": np.ones((2, 3), np.float32), "b.complex128": np.ones((1, 2))})
    small = archive([EMPTY, ("weights.safetensors", weights)])
    changes = [
        lambda: archive([("program.json", mutated(program, chance))]),
        lambda: archive([EMPTY, ("weights.safetensors", with_changed_bytes(weights, chance))]),
        lambda: sealed(with_changed_bytes(small, chance)),
    ]
    for change in changes:
        assert {opened(path, change()) for _ in range(150)} == {True, False}


def test_the_manual_has_the_real_grammar_and_limits():
    text = MANUAL.read_text()
    grammar = re.search(r"```text\n(FunctionDef.*?)\n```", text, re.DOTALL)[1]
    assert {line.split()[0]: " ".join(line.split()[1:]) for line in grammar.split("\n")} == syntax.GRAMMAR
    limits = [*container.MAX_BYTES.values(), container.MAX_DEPTH, reader.MAX_ROWS, reader.MAX_VALUES]
    stated = re.findall(r"\| ([\d,]+)( [MG]iB)? \|$", text, re.MULTILINE)
    assert [int(n.replace(",", "")) << {"": 0, " MiB": 20, " GiB": 30}[unit] for n, unit in stated] == limits

"""The documentation's code runs, and what it lists is what the package has."""

import importlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import opwright as ow
from opwright import runtime

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("language", "runtime", "graphs"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def python(*args, cwd):
    done = subprocess.run([sys.executable, *args], cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_blocks_of_a_page_run_as_one_script(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    python("-W", "error:::__main__", "page.py", cwd=tmp_path)


def test_the_explain_commands_run():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("opwright explain")]
    assert commands
    for command in commands:
        assert "## Schedule" in python("-m", *command, cwd=ROOT)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_every_public_name_is_documented():
    names = [*ow.__all__, *runtime.__all__]
    assert [name for name in names if not re.search(rf"`(ow\.)?{name}[`(\[]|ow\.{name}\b", REFERENCE)] == []


def test_every_environment_variable_is_documented():
    source = "".join(path.read_text() for path in Path(ow.__file__).parent.rglob("*.py"))
    assert set(re.findall(r'"(OPWRIGHT_[A-Z_]+)"', source)) == set(re.findall(r"OPWRIGHT_[A-Z_]+", REFERENCE))


@pytest.mark.parametrize(
    ("row", "constant"),
    [
        ("Characters in a signature", "language.signature.MAX_LENGTH"),
        ("Core axes of one tensor", "language.signature.MAX_AXES"),
        ("Depth of one size expression", "language.signature.MAX_DEPTH"),
        ("Axes of any array", "frontend.values.MAX_RANK"),
        ("Axes of any array", "call.arrays.MAX_RANK"),
        ("Elements of an input or output", "ir.expr.MAX_SIZE"),
        ("Items of a tuple", "frontend.values.MAX_UNROLL"),
        ("Elements of a global NumPy array", "frontend.constants.MAX_TABLE"),
        ("Depth of inlined calls", "frontend.calls.MAX_CALL_DEPTH"),
        ("Depth of branches", "frontend.context.MAX_NESTING"),
        ("Statements and calls", "frontend.context.MAX_STEPS"),
        ("CPU threads", "runtime.pool.MAX_THREADS"),
    ],
)
def test_a_stated_limit_is_the_real_one(row, constant):
    module, _, name = constant.rpartition(".")
    limit = getattr(importlib.import_module(f"opwright.{module}"), name)
    stated = re.search(rf"^\| {row}.* \| (\S+) \|$", REFERENCE, re.MULTILINE)[1]
    assert limit == (2 ** int(stated[3:]) if stated.startswith("2**") else int(stated.replace(",", "")))

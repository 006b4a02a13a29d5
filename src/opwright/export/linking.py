"""Makes a shared library with the system's C compiler."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from opwright.export.tables import Tables

FOLDER = Path(__file__).parent

# The library stays loaded, since its threads and its callers' tables point into it.
_FLAGS = "-std=gnu11 -O1 -fwrapv -fPIC -shared -pthread -Wl,-z,nodelete,-z,defs,-z,noexecstack"


def compiler() -> list[str]:
    wanted = shlex.split(os.environ.get("CC", ""))
    for command in [wanted] if wanted else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    problem = f"CC names {wanted[0]}, which is not there" if wanted else "none is on the PATH"
    raise RuntimeError(f"exporting needs a C compiler, and {problem}: apt install gcc libc6-dev, or dnf install gcc")


def link(output: Path, tables: Tables, sources: Sequence[Path], symbols: Sequence[str]) -> None:
    """The file appears whole or not at all, and shows only `symbols`."""
    with tempfile.TemporaryDirectory(prefix=".opwright-", dir=output.parent) as name:
        folder = Path(name).absolute()
        files = {f"plan{at}.o": data for at, data in enumerate(tables.objects)}
        files["tables.c"] = "\n".join(tables.lines).encode()
        for file, data in files.items():
            (folder / file).write_bytes(data)
        (folder / "symbols").write_text(f"{{ global: {'; '.join(symbols)}; local: *; }};")
        command = [*compiler(), *_FLAGS.split(), *[f"-D{key}={value}" for key, value in tables.limits.items()]]
        command += [
            "-iquote",
            str(FOLDER),
            *map(str, [FOLDER / "core.c", *sources, *[folder / each for each in files]]),
        ]
        for option in (f"--version-script={folder / 'symbols'}", f"-soname={output.name}"):
            command += ["-Xlinker", option]
        command += ["-o", str(folder / "library"), "-lm", "-ldl"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line or "undefined" in line]
            raise RuntimeError(f"{command[0]} cannot build the library: {' '.join(errors[:3] or [done.stderr])[:600]}")
        os.replace(folder / "library", output)

"""The `opwright` command."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import opwright as ow
from opwright.checking import NAMES
from opwright.cli import bench, check, demo, devices, explain, export, package
from opwright.cli.failure import Failure, one_line


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            _run(_parser().parse_args(argv))
        finally:
            _flush()
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (Failure, ow.CompileError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        print(f"opwright: {one_line(error)}", file=sys.stderr)
        return 1
    return 0


def _run(options: argparse.Namespace) -> None:
    match options.command:
        case "bench":
            bench.run(options.op, options.target, options.size, options.dtype, options.value)
        case "check":
            check.run(options.op, options.skip, options.size, options.dtype, options.value)
        case "demo":
            demo.run(options.output)
        case "devices":
            devices.run()
        case "explain":
            explain.run(options.op, options.target, options.size, options.dtype, options.value)
        case "export":
            flags = options.size, options.dtype, options.value
            export.run(options.op, options.to, options.output, options.target, *flags)
        case "package":
            package.run(options.file, options.output, options.target)


def _flush() -> None:
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would fail again as it exits
        raise


def _parser() -> argparse.ArgumentParser:
    # Without abbreviations, a later flag cannot break a command line that works today.
    parser = argparse.ArgumentParser("opwright", description=ow.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"opwright {ow.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    command("demo", "run, check and time two ops on the best device, and draw a picture").add_argument(
        "-o", "--output", type=Path, default="mandelbrot.png", metavar="PATH", help="the PNG (default: %(default)s)"
    )
    command("devices", "list the hardware that ops can run on")
    explaining = command("explain", "show the IR, the schedule and the machine code of an op and its backward")
    explaining.add_argument("op", metavar="FILE.py:OP", help="the file is run, as by an import")
    explaining.add_argument(
        "--target", default="cpu", help="cpu (the default), cuda, or one that may be absent: avx2, aarch64, sm_90, ..."
    )
    timing = command("bench", "time an op and its backward beside their floors, and say what limits them")
    timing.add_argument("op", metavar="FILE.py:OP", help="the file is run, as by an import")
    timing.add_argument("--target", default="cpu", choices=["cpu", "cuda"], help="where it runs (default: %(default)s)")
    packing = command("package", "store the ops of a file, so that graphs can run them without it")
    packing.add_argument("file", type=Path, metavar="FILE.py", help="the file is run, as by an import")
    packing.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.owpkg", help="replaced if it exists")
    packing.add_argument(
        "--target", action="append", default=[], help="prebuild its EXAMPLES for cpu, avx2, sm_90, ... (repeatable)"
    )
    exporting = command("export", "build the ops of a file into a shared library that needs no Python")
    exporting.add_argument("op", metavar="FILE.py[:OP]", help="the file is run, as by an import")
    exporting.add_argument("--to", required=True, choices=export.HOSTS, help="who will load the library")
    exporting.add_argument("-o", "--output", type=Path, metavar="OUT.so", help="replaced if it exists")
    exporting.add_argument(
        "--target", action="append", default=[], help="cpu (the default), avx2, cuda, sm_80, ... (repeatable)"
    )
    checking = command("check", "test the ops of a file for wrong results, gradients and handling of strides")
    checking.add_argument("op", metavar="FILE.py[:OP]", help="the file is run, as by an import")
    checking.add_argument("--skip", action="append", default=[], choices=NAMES, help="leave out a check (repeatable)")
    for flag, form, summary in [
        ("--size", "AXIS=N", "the size of an axis of the signature, or the batch shape as ...=8,128"),
        ("--dtype", "[TENSOR=]DTYPE", "the dtype of one tensor, or of all that need not be integers"),
        ("--value", "NAME=VALUE", "a scalar or Const parameter, or None for an optional tensor"),
    ]:
        for each in (explaining, timing, checking, exporting):
            each.add_argument(flag, action="append", default=[], metavar=form, help=f"{summary} (repeatable)")
    return parser

"""Kernels with TensorRT's parameters: input addresses, int32 extras, and output addresses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from opwright.codegen.kernels import GpuKernel
from opwright.dtypes import int32, int64
from opwright.ir.expr import ONE, TRUE, Buffer, Expr, Var, equal
from opwright.ir.nodes import Counted, Stmt
from opwright.schedule.nodes import Flat

STATUS = Flat("status", int64, (ONE,))  # 0, or 1 plus the position of the site that failed


@dataclass(frozen=True, eq=False)
class Everywhere(Counted):
    """A loop whose iterations are dealt out to all threads of the grid, whatever their teams."""


@dataclass(frozen=True, eq=False)
class Say(Stmt):
    """Prints a line on the process's standard output, once for the whole grid."""

    text: str


class LayerKernel(GpuKernel):
    """Its parameters are all variables. In terms of them, `sizes` has each dynamic axis and `places` each address."""

    sizes: Mapping[Var, Expr]
    places: Mapping[Flat, Expr]

    def parameter(self, arg: Buffer | Var, name: str) -> str:
        if not isinstance(arg, Var) or arg.dtype is not int32:
            return super().parameter(arg, name)
        self.bound[arg] = name, False
        return f"i32 {name}"

    def enter(self) -> None:
        super().enter()
        for axis, size in self.sizes.items():
            self.bind(axis, size)
        for buffer, address in self.places.items():
            pointer = f"inttoptr i64 {self.get(address)} to {self.pointer_type(buffer)}"
            self.pointers[buffer] = self.op(pointer)
            if buffer is STATUS:  # under the names by which checks are reported
                self.do(f"%status = {pointer}")
                self.do("%base = add i64 0, 1")
            elif buffer not in self.kernel.body.writes:
                self.constant.add(buffer)

    def stmt(self, stmt: Stmt) -> None:
        position = self.kernel.team * self.kernel.team_size + self.kernel.thread
        if isinstance(stmt, Everywhere):
            leader, self.leader = self.leader, TRUE
            with self.counting(stmt.count, stmt.body, position, self.groups * self.threads) as index:
                self.bind(stmt.index, index)
                self.run(stmt.body)
            self.leader = leader
        elif isinstance(stmt, Say):
            with self.when(equal(position, 0)):
                self.say(stmt.text)
        else:
            super().stmt(stmt)

    def say(self, text: str) -> None:
        data = text.replace("%", "%%").replace("\0", " ").encode(errors="replace") + b"\n\0"
        name, escaped = f"@message{next(self.serials)}", "".join(f"\\{byte:02x}" for byte in data)
        space = " addrspace(1)" * self.on_cuda
        self.declarations[f'{name} = internal{space} constant [{len(data)} x i8] c"{escaped}"'] = None
        if self.on_cuda:
            self.call("i32", "@vprintf", ("ptr", f"addrspacecast (ptr{space} {name} to ptr)"), ("ptr", "null"))
        else:
            self.call("i32", "@dprintf", ("i32", "1"), ("ptr", name))

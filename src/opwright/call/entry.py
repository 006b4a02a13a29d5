"""A plan's host entry: native code with a C ABI and no Python in it.

    int64_t measure(const DLTensor *inputs, const int64_t *scalars, DLDevice device, int64_t units, int64_t separate,
                    int64_t *frame);
    int64_t run(const int64_t *frame, const DLTensor *outputs, const Launcher *launcher, void *stream);

    struct Launcher {
        int32_t (*launch)(const Launcher *, void *kernel, const int64_t *args, int64_t count, int64_t groups,
                          int64_t threads, int64_t shared_bytes, void *stream);
        int64_t *status;        // where CUDA kernels report a failed check, as `site_base` plus the site's position
        int64_t site_base;
        void **kernels;         // one per launch
    };

`measure` checks that the inputs are of the plan's class, and returns 0, UNFIT or TOO_LARGE. It refuses mutated inputs
that might overlap, unless `separate` is set. It fills `frame`, which has `frame_words` words: the number of elements of
the largest array, the shape of each output, the bytes of workspace if the plan has scratch, and what `run` needs.

`run` takes the outputs and then the workspace. It returns 0, a launcher's error code negated, or on a device that it
waits for, 1 plus the position of the site that failed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from opwright import dtypes
from opwright.call import specialise, words
from opwright.call.arrays import dtype_code
from opwright.call.specialise import Placement, caller_shape, room
from opwright.call.words import Value, Word, Writer, negated, pick
from opwright.codegen.host import emit_scalars
from opwright.dtypes import DType
from opwright.ir.expr import MAX_SIZE, TRUE, Buffer, Const, Expr, Var, cast, postorder
from opwright.ir.nodes import Function
from opwright.ir.plan import Plan, Specialisation

UNFIT, TOO_LARGE = 1, -(2**63)

_SCRATCH_ALIGNMENT = 256
_MAX_GPU_GROUPS = 2**31 - 1
_TENSOR_BYTES = 48
_DATA, _DEVICE, _RANK, _DTYPE, _SHAPE, _STRIDES, _OFFSET = 0, 8, 16, 20, 24, 32, 40


def caller_dtype(buffer: Buffer) -> DType:
    return dtypes.complex_of(buffer.dtype) if buffer.complex else buffer.dtype


def size_count(function: Function, plan: Plan) -> int:
    """How many sizes follow the frame's first word."""
    return sum(len(caller_shape(buffer)) for buffer in function.outputs) + bool(plan.scratch)


def frame_words(function: Function, plan: Plan) -> int:
    return 1 + size_count(function, plan) + len(_carried(plan))


def source(
    function: Function, specialisation: Specialisation, plan: Plan, *, exact: bool = True, needs: Expr = TRUE
) -> str:
    """Unless `exact`, it also accepts the calls that the plan is right for but that have a class of their own.

    `needs` is a further condition on the function's sizes and scalars.
    """
    measure = _Measure(function, specialisation, plan, exact)
    measure.write(needs)
    return "\n".join([
        *dict.fromkeys(measure.declarations),
        "define i64 @measure(ptr %inputs, ptr %scalars, i64 %device, i64 %units, i64 %separate, ptr %frame) {",
        *measure.code.lines,
        "ret i64 0\n}",
        "define i64 @run(ptr %frame, ptr %outputs, ptr %launcher, ptr %stream) {",
        *_run(function, plan).lines,
        "ret i64 0\n}",
    ])  # fmt: skip


def _carried(plan: Plan) -> list[Expr | Buffer]:
    """What the frame takes from `measure` to `run`. For a scratch buffer that is its offset in the workspace."""
    needed = [each for launch in plan.launches for each in (launch.groups, *launch.args)]
    return list(dict.fromkeys(each for each in needed if each not in plan.outputs))


def _address(code: Writer, tensors: str, position: int) -> Word:
    at = position * _TENSOR_BYTES
    return code.load(tensors, at + _DATA).binary("add", code.load(tensors, at + _OFFSET))


def _is_multiple(size: Word, divisor: int) -> Value:
    return size.binary("srem", divisor) == 0


class _Measure:
    def __init__(self, function: Function, specialisation: Specialisation, plan: Plan, exact: bool) -> None:
        self.function, self.specialisation, self.plan, self.exact = function, specialisation, plan, exact
        self.gpu = plan.target.is_gpu
        self.code = Writer()
        self.declarations = list(words.DECLARATIONS)
        self.values: dict[Any, Value] = {plan.units: Word(self.code, "%units")}  # by variable, expression or buffer
        self.typed: dict[Var, str] = {}  # the scalars that are not i64, in their own types

    def write(self, needs: Expr) -> None:
        function, plan, code = self.function, self.plan, self.code
        self.read_scalars()
        shapes = self.read_shapes()
        if needs is not TRUE:
            code.require([self.evaluate([cast(needs, dtypes.int64)])[0] == 1], UNFIT)
        self.compute([size for buffer in function.inputs + function.outputs for size in buffer.shape])
        for buffer, shape in zip(function.inputs, shapes, strict=True):
            code.require([a == self.values[b] for a, b in zip(shape, caller_shape(buffer), strict=True)], UNFIT)
        outputs = [[self.values[size] for size in buffer.shape] for buffer in function.outputs]
        rooms = [room([self.values[size] for size in each.shape]) for each in function.inputs + function.outputs]
        code.require([*[size >= 0 for shape in outputs for size in shape], *[n <= MAX_SIZE for n in rooms]], UNFIT)
        placements = [self.read_layout(position, shape) for position, shape in enumerate(shapes)]
        small = specialise.has_small_offsets(placements, rooms[len(shapes) :])
        code.require([small if self.specialisation.small_offsets else not self.exact or negated(small)], UNFIT)
        if any(buffer.role == "mutated" for buffer in function.inputs):
            code.require([(Word(code, "%separate") >= 1) | self.are_apart(placements)], UNFIT)

        sizes = [self.values[size] for size in function.sizes]
        self.values.update({var: size // factor for (var, factor), size in zip(plan.sizes, sizes, strict=True)})
        self.values.update({var: placements[at].strides[axis] // factor for var, at, axis, factor in plan.strides})
        if plan.derived:
            variables, exprs = zip(*plan.derived, strict=True)
            self.values.update(zip(variables, self.evaluate(exprs), strict=True))
        workspace = self.lay_out_launches()
        largest = 0
        for elements in rooms:
            largest = pick(elements >= largest, elements, largest)
        frame = [largest, *[self.values[size] for buffer in function.outputs for size in caller_shape(buffer)]]
        frame += [workspace] * bool(plan.scratch) + [self.values[each] for each in _carried(plan)]
        for position, value in enumerate(frame):
            code.store(value, "%frame", 8 * position)

    def read_scalars(self) -> None:
        for position, variables in enumerate(zip(self.function.scalars, self.plan.scalars, strict=True)):
            word = self.code.load("%scalars", 8 * position)
            conversion = {"bool": f"trunc i64 {word} to i1", "float": f"bitcast i64 {word} to double"}
            self.values.update(dict.fromkeys(variables, word))
            if instruction := conversion.get(variables[0].dtype.kind):
                self.typed.update(dict.fromkeys(variables, self.code.emit(instruction).name))
            else:  # the IR takes for granted that one which is an axis lies in its range
                self.code.require([word >= variables[0].lo, word <= variables[0].hi], UNFIT)

    def read_shapes(self) -> list[list[Word]]:
        """Checks the inputs' types, and the classes of the size variables."""
        code, shapes = self.code, []
        for position, buffer in enumerate(self.function.inputs):
            at, rank = position * _TENSOR_BYTES, len(caller_shape(buffer))
            same_type = code.load("%inputs", at + _DTYPE, "i32") == dtype_code(caller_dtype(buffer))
            same_rank = code.load("%inputs", at + _RANK, "i32") == rank
            code.require([same_type, same_rank, code.load("%inputs", at + _DEVICE) == Word(code, "%device")], UNFIT)
            sizes = code.load("%inputs", at + _SHAPE, "ptr")
            shapes.append([code.load(sizes, 8 * axis) for axis in range(rank)])
            for axis, size in zip(caller_shape(buffer), shapes[-1], strict=True):
                if isinstance(axis, Var):
                    self.values.setdefault(axis, size)
        for var, wanted in zip(self.function.sizes, self.specialisation.sizes, strict=True):
            size = self.values[var]
            divisor = specialise.size_divisor(self.function, var, size, self.gpu)
            own = self.function.batch[self.function.mapped :]
            constant = var in own and size == 1  # such an axis has a function of its own
            fits = (
                [divisor == wanted.divisor, negated(constant)] if self.exact else [_is_multiple(size, wanted.divisor)]
            )
            code.require([size >= wanted.least, size <= wanted.most, *fits], UNFIT)
        return shapes

    def read_layout(self, position: int, shape: Sequence[Word]) -> Placement:
        code, wanted = self.code, self.specialisation.layouts[position]
        address = self.values[self.plan.inputs[position]] = _address(code, "%inputs", position)
        steps = code.load("%inputs", position * _TENSOR_BYTES + _STRIDES, "ptr")
        strides = [code.load(steps, 8 * axis) for axis in range(len(shape))]
        found = specialise.placement(self.function.inputs[position], address, shape, strides, self.gpu)
        same = [kind == specialise.STRIDES.index(name) for kind, name in zip(found.kinds, wanted.strides, strict=True)]
        has_memory = found.empty | negated(address == 0)
        if self.exact:
            same += [found.alignment == wanted.alignment, found.divisor == wanted.divisor]
        else:
            same = [is_same for is_same, name in zip(same, wanted.strides, strict=True) if name != "free"]
            same += [found.alignment >= wanted.alignment, found.divisor >= wanted.divisor]
        code.require([*same, has_memory], UNFIT)
        return found

    def are_apart(self, placements: Sequence[Placement]) -> Value:
        """Whether each mutated input is dense, and lies in a range of addresses that no other input reaches."""
        spans, tests = [], []
        for buffer, found in zip(self.plan.inputs, placements, strict=True):
            address, itemsize = self.values[buffer], buffer.dtype.itemsize
            spans.append((address + found.below * itemsize, address + (found.above + 1) * itemsize))
        for position, (low, high) in enumerate(spans):
            if self.function.inputs[position].role == "mutated":
                tests.append(set(self.specialisation.layouts[position].strides) <= {"dense"})
                tests += [(high <= start) | (end <= low) for start, end in spans[:position] + spans[position + 1 :]]
        return words.all_of(tests)

    def lay_out_launches(self) -> Value:
        """Computes the grids and where each scratch buffer starts. Returns the bytes that those take."""
        plan, total = self.plan, 0
        grids = [launch.groups for launch in plan.launches]
        self.compute([*grids, *[buffer.shape[0] for buffer in plan.scratch]])
        for buffer in plan.scratch:
            self.values[buffer], count = total, self.values[buffer.shape[0]]
            total += (pick(count >= 1, count, 1) * buffer.dtype.itemsize + _SCRATCH_ALIGNMENT - 1) & -_SCRATCH_ALIGNMENT
        most_groups = _MAX_GPU_GROUPS if self.gpu else MAX_SIZE
        self.code.require([total <= MAX_SIZE, *[self.values[groups] <= most_groups for groups in grids]], TOO_LARGE)
        return total

    def evaluate(self, exprs: Sequence[Expr]) -> list[Word]:
        names = {var: str(value) for var, value in self.values.items() if isinstance(var, Var)} | self.typed
        lines, results, declarations = emit_scalars(exprs, names, f"s{len(self.code.lines)}.")
        self.code.lines += lines
        self.declarations += declarations
        return [Word(self.code, name) for name in results]

    def compute(self, roots: Sequence[Expr]) -> None:
        """Finds the values of int64 expressions. Sums and products, which wrap in the IR, are checked here."""
        nodes = [each for each in postorder(roots, self.values) if each.dtype is dtypes.int64]
        others = [each for each in nodes if each.op not in ("poly", "const")]
        if others:
            self.values.update(zip(others, self.evaluate(others), strict=True))
        for each in nodes:
            if isinstance(each, Const):
                self.values[each] = each.value
            elif each.op == "poly":
                self.values[each] = sum(
                    math.prod([self.values[a] for a in atoms]) * scale for atoms, scale in each.attr
                )


def _run(function: Function, plan: Plan) -> Writer:
    code, waits = Writer(), plan.target.kind != "cuda"
    args = code.emit(f"alloca [{max([len(each.args) for each in plan.launches], default=0) + 2} x i64]")
    launcher, kernels = code.load("%launcher", 0, "ptr"), code.load("%launcher", 24, "ptr")
    if waits:  # a word of this call's own, since calls on other threads fail independently
        status = code.emit("alloca i64")
        code.store(0, status, 0)
        reporting = [code.emit(f"ptrtoint ptr {status} to i64"), 1]
    else:
        reporting = [code.load("%launcher", 8), code.load("%launcher", 16)]
    first = 1 + size_count(function, plan)
    values = {each: code.load("%frame", 8 * at) for at, each in enumerate(_carried(plan), first)}
    values.update({buffer: _address(code, "%outputs", at) for at, buffer in enumerate(plan.outputs)})
    for buffer in plan.scratch:
        if buffer in values:
            values[buffer] = values[buffer].binary("add", _address(code, "%outputs", len(plan.outputs)))
    for at, launch in enumerate(plan.launches):
        groups, slots = values[launch.groups], [values[arg] for arg in launch.args] + reporting * bool(plan.sites)
        code.lines += [f"br i1 {groups >= 1}, label %launch{at}, label %after{at}", f"launch{at}:"]
        for position, value in enumerate(slots):
            code.store(value, args, 8 * position)
        kernel, grid = (
            code.load(kernels, 8 * at, "ptr"),
            f"i64 {groups}, i64 {launch.threads}, i64 {launch.shared_bytes}",
        )
        result = code.emit(
            f"call i32 {launcher}(ptr %launcher, ptr {kernel}, ptr {args}, i64 {len(slots)}, {grid}, ptr %stream)"
        )
        failure = code.emit(f"sub i64 0, {code.emit(f'zext i32 {result} to i64')}")
        code.require([failure == 0], failure)
        if waits and plan.sites:
            site = code.load(status, 0)
            code.require([site == 0], site)
        code.lines += [f"br label %after{at}", f"after{at}:"]
    return code

"""Random ops. A seed gives the text of a script that defines one, with the description of its inputs."""

import contextlib
import dataclasses
import math
from random import Random

from fuzz.expressions import COLUMN, MATRIX, MAX_TRIPS, ROW, SCALAR, UNARY, Expressions, Variable

SCRIPT = """\
import opwright as ow


def softened(a, b):
    if a > 0.25:
        return a + ow.tanh(b) * (a - 0.25)
    return a


def then(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@ow.op({signature!r})
def program({tensors}, alpha: float, steps: int):
{body}


INPUTS = {inputs!r}

if __name__ == "__main__":
    from fuzz.compare import TARGETS, compare
    from fuzz.variants import compare_variants

    print(compare(program, INPUTS), compare_variants(program, INPUTS, TARGETS))
"""

LAYOUTS = ["contiguous"] * 5 + ["transposed", "stepped", "reversed", "offset"]


class Statements(Expressions):
    def __init__(self, *args, small):
        super().__init__(*args)
        self.small = small
        self.lines, self.indent, self.names = [], 1, 0
        self.outputs = []
        self.exits = ["return"]  # the jumps that are allowed here
        self.effects = []  # within a foreach: writers of the statements that may reach outside it

    def emit(self, line):
        self.lines.append("    " * self.indent + line)

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def depth(self):
        return self.random.choice([0, 1, 1, 1, 2] if self.small else [1, 1, 2] if self.trips > 20 else [1, 2, 2, 3])

    @contextlib.contextmanager
    def nested(self, header, trips=1, **changes):
        self.emit(header)
        changes = {"variables": list(self.variables), "indent": self.indent + 1, "trips": self.trips * trips, **changes}
        saved = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        yield
        vars(self).update(saved)

    def block(self, most=2):
        for _ in range(self.random.randint(1, min(most, 2) if self.small else most)):
            self.statement()

    def statement(self):
        writable = [each for each in self.variables if each.writable]
        arrays = [each for each in writable if each.shape]
        can_nest = self.indent <= 3 and len(self.lines) < (6 if self.small else 22)
        can_loop = can_nest and self.trips * 3 <= MAX_TRIPS
        self.pick(
            self.define,
            *[writable and (lambda: self.assign(self.recent(writable)))] * 3,
            *[arrays and (lambda: self.store(self.recent(arrays)))] * 3,
            *self.effects,
            *[can_nest and self.branch] * 2,
            *[can_loop and self.for_loop] * 2,
            can_loop and self.while_loop,
            *[can_loop and len(self.shapes) > 1 and writable and self.foreach] * 2,
            self.exits and (self.indent > 1 or self.chance(0.3)) and self.jump,
        )

    def fresh(self, kind, shape):
        """An expression that aliases nothing, and whose type is the same wherever it is assigned."""
        value = self.value(kind, shape, self.depth())
        return f"ow.int64({value}) + 0" if kind == "int" else f"ow.tanh({value})" if self.indent > 1 else f"{value} * 1"

    def define(self, kind=None, shape=None):
        kind = kind or self.random.choice(["float", "float", "float", "int"])
        shape = self.random.choice(self.shapes) if shape is None else shape
        variable = Variable(self.name("v"), kind, shape, writable=True)
        zeros = f"ow.zeros(({', '.join(shape)},){', ow.int64' * (kind == 'int')})"
        self.emit(f"{variable.name} = {zeros if shape and self.chance(0.15) else self.fresh(kind, shape)}")
        self.variables.append(variable)

    def product(self):
        shape, other, matrix = self.random.choice([(COLUMN, ROW, "a"), (ROW, COLUMN, "a.T")])
        forms = ["{0} @ {1}", "ow.sum(({0} - {1}) ** 2, axis=1)", "ow.max({0} + {1}, axis=1)"]
        vector = f"({self.floating(other, 1)} + x[0])"
        value = f"({self.random.choice(forms + forms[:1]).format(matrix, vector)} / {other[0]})"
        self.variables.append(Variable(self.name("v"), "float", shape, writable=True))
        self.emit(f"{self.variables[-1].name} = {self.random.choice(UNARY).format(value)}")

    def assign(self, target):
        name, value = target.name, self.fresh(target.kind, target.shape)
        scaled = f"{name} * {0.5 if target.kind == 'float' else 3}"
        self.emit(self.random.choice([f"{name} = {value}", f"{name} += {value}", f"{name} = {scaled} - ({value})"]))

    def store(self, target):
        name, kind, shape = target.name, target.kind, target.shape
        sign = self.random.choice(["=", "=", "+="])

        def element():
            place = [":" if len(shape) == 2 and self.chance(0.3) else self.index(axis, 1) for axis in shape]
            rest = tuple(axis for axis, part in zip(shape, place, strict=True) if part == ":")
            return f"{name}[{', '.join(place)}] {sign} {self.fresh(kind, rest)}"

        def window():
            part = self.window(shape[0], 0)
            return f"{name}[{part}] {sign} ({self.fresh(kind, shape)})[{part}]"

        def scatter():
            return f"{name}[ow.int64({self.integer(shape[:1], 1)}) % {shape[0]}] += {self.fresh(kind, shape)}"

        self.emit(
            self.pick(
                *[element] * 4,
                window,
                scatter,
                lambda: self.random.choice([f"{name}[1:] = {name}[:-1]", f"{name}[:] = {name}[::-1]"]),
                lambda: f"{name}[:-1] {sign} ({self.fresh(kind, shape)})[1:]",
            )
        )

    def branch(self):
        with self.nested(f"if {self.condition(SCALAR, 1)}:"):
            self.block()
        if self.chance(0.4):
            with self.nested("else:"):
                self.block()

    def jump(self):
        with self.nested(f"if {self.condition(SCALAR, 1)}:"):
            jump = self.random.choice(self.exits)
            self.emit(self.returning(everything=False) if jump == "return" else jump)

    def loop_exits(self):
        return ["break", "continue", *["return"] * ("return" in self.exits)]

    def extent(self, axis):
        """The whole axis if the reference can afford it, and otherwise its start."""
        size, affordable = self.sizes[axis], MAX_TRIPS // self.trips
        return (axis, size) if size <= affordable else (f"min({axis}, {min(affordable, 19)})", min(affordable, 19))

    def for_loop(self):
        index, axis = self.name("i"), None
        if len(self.shapes) > 1 and self.chance(0.7):
            axis = self.axis()
            stop, trips = self.extent(axis)
            start = self.index(axis, 0)
            bounds = self.random.choice([stop, stop, f"1, {stop}, 2", f"{stop} - 1, -1, -1", f"abs({start}), {stop}"])
        else:
            bounds, trips = self.random.choice(["3", "steps", f"{self.integer(SCALAR, 1)} % 4"]), 3
        with self.nested(f"for {index} in range({bounds}):", trips, exits=self.loop_exits()):
            self.variables.append(Variable(index, "int", SCALAR, below=axis))
            self.block(3)

    def while_loop(self):
        count = self.name("c")
        self.emit(f"{count} = ow.int64(0)")
        self.variables.append(Variable(count, "int", SCALAR))
        header = f"while {count} < 4 and ({count} == 0 or {self.condition(SCALAR, 1)}):"
        with self.nested(header, 3, exits=self.loop_exits()):
            self.emit(f"{count} += 1")
            self.block()

    def foreach(self):
        both = (
            MATRIX in self.shapes and self.trips * self.sizes["m"] * self.sizes["n"] <= MAX_TRIPS and self.chance(0.3)
        )
        axes = MATRIX if both else (self.axis(),)
        extents, trips = zip(*map(self.extent, axes), strict=True)
        indices = [Variable(self.name("i"), "int", SCALAR, below=axis) for axis in axes]
        place = ", ".join(index.name for index in indices)
        writable = [each for each in self.variables if each.writable]
        targets = self.random.sample(writable, min(len(writable), self.random.randint(1, 2)))
        effects = [self.effect(target, axes, place) for target in targets]
        readable = [dataclasses.replace(each, writable=False) for each in self.variables if each not in targets]
        header = f"for {place} in ow.foreach({', '.join(extents)}):"
        with self.nested(header, math.prod(trips), variables=readable + indices, exits=["continue"], effects=effects):
            if self.chance(0.7):
                self.block()
            for effect in effects:
                effect()

    def effect(self, target, axes, place):
        """Each iteration writes its own part of `target`, or all of them accumulate into it with one function."""
        name, kind = target.name, target.kind
        if target.shape[: len(axes)] == axes and self.chance(0.7):
            sign, rest = self.random.choice(["=", "=", "+="]), target.shape[len(axes) :]
            return lambda: self.emit(f"{name}[{place}] {sign} {self.fresh(kind, rest)}")
        forms = ["{0} += {1}", "{0} += {1}", "{0} = {0} - ({1})", "{0} = ow.maximum({0}, {1})"]
        form = self.random.choice(forms + ["{0} |= {1}"] * (kind == "int"))

        def accumulate():
            where = f"{name}[{', '.join(self.index(axis, 1) for axis in target.shape)}]" if target.shape else name
            self.emit(form.format(where, self.fresh(kind, SCALAR)))

        return accumulate

    def returning(self, everything):
        """With `everything`, each variable that the program could have changed reaches an output."""
        values = []
        for kind, shape in self.outputs:
            terms = [self.value(kind, shape, 0 if self.small else 1)]
            for each in self.visible(kind, writable=True) if everything else ():
                whole = each.shape in (shape, SCALAR)
                terms.append(each.name if whole else f"ow.{'mean' if kind == 'float' else 'sum'}({each.name})")
            values.append(" + ".join([f"ow.int64({terms[0]})" if kind == "int" else terms[0], *terms[1:]]))
        return f"return {', '.join(values)}"


def generate(seed, small=False):
    random = Random(seed)
    style = random.choice(["elementwise", "rows", "rows", "rows", "whole"])
    dtype = random.choice(["float32"] * 4 + ["float64"] * (2 if small else 4) + ["float16", "bfloat16"])
    n = random.choice([1, 2, 3, 5, 7, 8, 16, 17, 31, 32, 33, 48, 64, 100, 128, 257, 1024, 4099])
    sizes = {"n": n, "m": random.choice([1, 2, 3, 4, 9, 16, 35] if n < 300 else [2, 3])}
    batch = random.choice([(), (1,), (2,), (3,), (2, 2), (5,)] if style == "rows" else [()])
    tiled = seed % 25 == 24  # large enough for products with a matrix that the whole batch shares to run in tiles
    if tiled:
        style, batch = "rows", random.choice([(19,), (33,), (2, 17)])
        sizes = {axis: random.choice([33, 36, 48, 67]) for axis in sizes}
    tensors = {"x": ("float", ROW), "y": ("float", ROW), "k": ("int", ROW)}
    if style == "elementwise":
        batch = random.choice([(1,), (7,), (16,), (3, 5), (33,), (2, 16), (2, 1, 3)])
        tensors = {name: (kind, SCALAR) for name, (kind, _) in tensors.items()}
    elif tiled or random.random() < 0.5:
        tensors |= {"a": ("float", MATRIX), "j": ("int", MATRIX)}

    writer = Statements(random, sizes, math.prod(batch), dtype in ("float16", "bfloat16"), small=small)
    writer.variables = [Variable(name, kind, shape, exact=True) for name, (kind, shape) in tensors.items()]
    if style != "elementwise":
        writer.shapes += [ROW, COLUMN, MATRIX] if "a" in tensors else [ROW]
        writer.emit("m, n = a.shape" if "a" in tensors else "n = len(x)")
    else:
        _give_scalars_a_small_row(writer)
    output_shapes = [SCALAR] if style == "elementwise" else writer.shapes
    kinds = ["float", *random.choice([[], ["float"], ["int"], ["int"]])]
    writer.outputs = [(kind, random.choice(output_shapes)) for kind in kinds]
    for kind, shape in writer.outputs:
        writer.define(kind, shape)
    for _ in range(tiled * (2 - small)):
        writer.product()
    writer.block(2 if small else 5)
    writer.emit(writer.returning(everything=True))

    shared = {
        name for name in tensors if style == "whole" or (style == "rows" and name != "x" and random.random() < 0.3)
    }
    shared |= {"a"} if tiled else set()
    arrays = []
    for name, (kind, shape) in tensors.items():
        own = [size if name == "x" or random.random() < 0.8 else 1 for size in batch] * (name not in shared)
        element = dtype if kind == "float" else random.choice(["int8", "uint8", "int32", "int64"])
        arrays.append(((*own, *[sizes[axis] for axis in shape]), element, random.choice(LAYOUTS)))
    copies = 0 if style == "whole" else random.choice([0, 0, 0, 37, 64, max(20_000 // (sizes["n"] * sizes["m"]), 2)])

    def entries(shapes):
        return ", ".join(" ".join(["..."] * batched + list(shape)) or "()" for shape, batched in shapes)

    inputs = entries([(shape, name not in shared) for name, (_, shape) in tensors.items()])
    outputs = entries([(shape, style != "whole") for _, shape in writer.outputs])
    return SCRIPT.format(
        signature=None if style == "elementwise" else f"{inputs} -> {outputs}",
        tensors=", ".join(tensors),
        body="\n".join(writer.lines),
        inputs={"seed": seed, "arrays": arrays, "copies": copies},
    )


def _give_scalars_a_small_row(writer):
    """Some elementwise ops work on an array of fixed size."""
    if writer.chance(0.3):
        writer.sizes["n"] = 3
        writer.shapes.append(ROW)
        writer.emit("n, row, counts = 3, ow.stack((x, y, x * 0.5)), ow.arange(3) * k")
        writer.variables += [Variable("row", "float", ROW, exact=True), Variable("counts", "int", ROW)]

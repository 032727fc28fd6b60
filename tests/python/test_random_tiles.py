"""Seeded random programs on tiles, against the same text run by Python on NumPy's arrays. All numbers are whole."""

import os
import random
import runpy
import textwrap
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from conftest import ROOT
from kernel_text import kernel_source, run
from reference import on, to_host

COUNT = int(os.environ.get("BITLATHE_TEST_PROGRAMS", 16))
PARAMETERS = "x: T.Tensor[T.float16, 2], y: T.Tensor[T.float32, 3]"
SIDE = 128


class Window:
    """Indexing it names a corner, as in a kernel."""

    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def __getitem__(self, corner):
        return self.array, tuple(at.start if isinstance(at, slice) else at for at in corner)


def covered(array, corner, shape):
    rows, columns = np.indices(shape) + np.array(corner[-2:])[:, None, None]
    inside = (rows >= 0) & (rows < array.shape[-2]) & (columns >= 0) & (columns < array.shape[-1])
    return inside, (*corner[:-2], rows[inside], columns[inside])


def copy(source, target):
    if isinstance(source, tuple):
        inside, index = covered(*source, target.shape)
        target[...] = 0
        target[inside] = source[0][index]
    elif isinstance(target, tuple):
        inside, index = covered(*target, source.shape)
        target[0][index] = source[inside]
    else:
        target[...] = source


def read(source, shape, dtype, mask=True):
    copy(source, tile := np.zeros(shape, dtype))
    return tile * mask


def gemm(a, b, sums, transpose_b, transpose_a, tf32):
    sums += (a.T if transpose_a else a).astype(sums.dtype) @ (b.T if transpose_b else b).astype(sums.dtype)


def topk(tile, k, axis):
    places = np.argsort(-tile, axis, kind="stable").take(range(k), axis)
    return np.take_along_axis(tile, places, axis), places


def cumsum(tile, axis, reverse):
    return np.flip(np.flip(tile, axis).cumsum(axis), axis) if reverse else tile.cumsum(axis)


def atomic(combine):
    def update(target, tile):
        inside, index = covered(*target, tile.shape)
        target[0][index] = combine(target[0][index], tile[inside])

    return update


PHILOX = np.vectorize(runpy.run_path(ROOT / "examples/harness.py")["philox"], [np.int64])
NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in ("int8", "int32", "float16", "float32", "where", "reshape")},
    e4m3=ml_dtypes.float8_e4m3fn,
    topk=topk,
    cumsum=cumsum,
    argmax=lambda tile, axis: tile.argmax(axis, keepdims=True),
    argmin=lambda tile, axis: tile.argmin(axis, keepdims=True),
    atomic_add=atomic(np.add),
    atomic_max=atomic(np.maximum),
    random_bits=lambda seed, counter: PHILOX(seed, counter.astype(object)),
    copy=copy,
    read=read,
    gemm=gemm,
    zeros=np.zeros,
    shared=lambda shape, dtype, swizzled=None: np.zeros(shape, dtype),
    cast=lambda tile, dtype: tile.astype(dtype),
    transpose=lambda tile: tile.T.copy(),
    indices=lambda shape: np.indices(shape, sparse=True),
    gather=lambda tile, *index: tile[index],
    sum=lambda tile, axis=None: tile.sum(axis, keepdims=axis is not None),
    max=lambda tile, axis: tile.max(axis, keepdims=True),
    parallel=np.ndindex,
    pipelined=lambda count, stages: range(count),
)


class Program:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.sides = self.random.choice([(64, 32), (64, 128), (16, 48), (32, 64), (5, 24), (16, 3)])
        self.threads = self.random.choice([32, 128, 128, 256] + [48, 96, 384] * (seed % 2))
        self.shapes, self.lines, self.depth, self.count = {}, [], 0, 0
        for _ in range(7):
            self.step()
        self.results = list(self.shapes)[-4:]
        self.lines += [f"T.copy({name}, y[{i}, 0, 0])" for i, name in enumerate(self.results)]
        self.lines.insert(-1, f"if T.sum({self.results[0]}) % 3 == 0:\n    return")

    def pick(self, *choices):
        return self.random.choice(choices)

    def say(self, line):
        self.lines.append("    " * self.depth + line)

    def name(self):
        self.count += 1
        return f"t{self.count}"

    def define(self, shape, expression):
        self.say(f"{(name := self.name())} = T.cast({expression}, T.int32) % 7 - 3")
        self.shapes[name] = shape
        return name

    def corner(self, turn=""):
        return f"x[{self.pick(0, 3, 40)}, {self.pick(0, 0, 8, 64, 5)}{turn}]"

    def tile(self, shape):
        known = [name for name, own in self.shapes.items() if own == shape]
        if known and self.random.random() < 0.85:
            return self.pick(*known[-3:])
        return self.define(shape, f"T.read({self.corner()}, {shape}, T.float32)")

    def in_shared(self, source, shape, dtype):
        self.say(f"{(name := self.name())} = T.shared({shape}, {dtype}{self.pick('', '', '', ', swizzled=False')})")
        self.say(f"T.copy({source}, {name})")
        return name

    def operand(self, shape, dtype):
        if self.depth and dtype == "T.float16" and self.random.random() < 0.7:
            return self.in_shared(self.corner(f" + turn{self.depth} * 16"), shape, dtype)
        tile = f"T.cast({self.tile(shape)}, {dtype})"
        return self.pick(lambda: tile, lambda: self.in_shared(tile, shape, dtype))()

    def product(self, m, n):
        k, flipped = self.pick(*self.sides), self.pick(False, True)
        dtype, turned = self.pick(*["T.float16"] * 4, "T.int8", "T.e4m3", "T.float32"), self.random.random() < 0.2
        wide, tf32 = "T.int32" if dtype == "T.int8" else "T.float32", dtype == "T.float32" and self.pick(False, True)
        self.say(f"{(sums := self.name())} = T.cast({self.tile((m, n))}, {wide})")

        def add():
            a, b = self.operand((k, m) if turned else (m, k), dtype), self.operand((n, k) if flipped else (k, n), dtype)
            self.say(f"T.gemm({a}, {b}, {sums}, transpose_b={flipped}, transpose_a={turned}, tf32={tf32})")

        self.pick(add, lambda: self.loop(add))()
        self.define((m, n), sums)

    def loop(self, body):
        outer = dict(self.shapes)
        turns = f"x.shape[1] // {self.pick(25, 50, 200)}"
        self.say(f"for turn{self.depth + 1} in T.pipelined({turns}, stages={self.pick(2, 3)}):")
        self.depth += 1
        body()
        self.depth, self.shapes = self.depth - 1, outer

    def carry(self, m, n):
        a, b = self.define((m, n), self.tile((m, n))), self.define((m, n), self.tile((m, n)))

        def body():
            self.step()
            self.say(f"{a}, {b} = {b}, ({a} + {self.tile((m, n))}) % 7 - 3")
            self.say(f"if turn{self.depth} % 2 == 1:\n{'    ' * (self.depth + 1)}{a} = -{b}")

        self.loop(body)

    def elements(self, m, n):
        target, a, b = self.define((m, n), self.tile((m, n))), self.tile((m, n)), self.tile((n, m))
        self.say(f"for i, j in T.parallel({m}, {n}):")
        other = f"{b}[j, i]" if b != target else "i"
        self.say(f"    {target}[i, j] = ({a}[i, j] + {other} + j) % 7 - 3")

    def update(self, m, n):
        tile, kind = self.tile((m, n)), self.pick("add", "max")
        self.say(f"T.atomic_{kind}(y[4, {self.pick(0, 90)}, {self.pick(0, 3)}], T.cast({tile}, T.float32) * 4)")
        self.define((m, n), f"T.read(y[4, 0, 0], {(m, n)}, T.float32)")

    def step(self):
        m, n = self.pick(*self.sides), self.pick(*self.sides)

        def any_tile():
            return self.tile(self.pick((m, n), (m, n), (m, 1), (1, n)))

        def reduce():
            axis, kind = self.pick(0, 1), self.pick("sum", "max", "argmax", "argmin")
            self.define((m, 1) if axis else (1, n), f"T.{kind}({self.tile((m, n))}, axis={axis})")

        def top():
            k = min(self.pick(1, 3), n)
            self.define((m, k), f"T.topk({self.tile((m, n))}, {k}, 1)[{self.pick(0, 1)}]")

        steps = [
            lambda: self.define((m, n), f"{self.tile((m, n))} {self.pick('+', '-', '*')} {any_tile()}"),
            lambda: self.define((m, n), f"T.where({any_tile()} > 0, {self.tile((m, n))}, T.indices({(m, n)})[1])"),
            lambda: self.define((m, n), f"T.transpose({self.tile((n, m))})"),
            lambda: self.define(
                (m, n), f"T.gather({self.tile((m, n))}, {any_tile()} % {m}, {self.tile((m, n))} % {n})"
            ),
            lambda: self.define((m, n), self.in_shared(self.tile((m, n)), (m, n), self.pick("T.int8", "T.float32"))),
            lambda: self.elements(m, n),
            lambda: self.define((m, n), f"T.cumsum({self.tile((m, n))}, {self.pick(0, 1)}, {self.pick(False, True)})"),
            lambda: self.define((m, n), f"T.reshape({self.tile((n, m))}, {(m, n)})"),
            lambda: self.define((m, n), f"T.read(x[3:, 8:], {(m, n)}, T.float32, mask={any_tile()} > 0)"),
            lambda: self.define((m, n), f"{self.tile((m, n))} ** ({any_tile()} + 3)"),
            lambda: self.define((m, n), f"T.random_bits({self.count}, {self.tile((m, n))}) % 7"),
            lambda: self.update(m, n),
            top,
            reduce,
            reduce,
        ]
        if self.depth < 2:
            steps += [lambda: self.product(m, n)] * 5 + [lambda: self.carry(m, n)] * 2
        self.pick(*steps)()


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_random_program_gives_what_numpy_does(device, seed):
    if device == "opencl" and seed % 4 != seed // 4 % 4:
        pytest.skip("OpenCL's drivers compile slowly, so they take one program in four")
    program = Program(seed)
    text = "\n".join(program.lines)
    x = np.random.default_rng(seed).integers(-3, 4, (100, 101 if seed % 4 == 3 else 104)).astype(np.float16)
    expected, y = np.full((5, SIDE - 1, SIDE), 9, np.float32), on(device, np.full((5, SIDE - 1, SIDE), 9, np.float32))
    exec(f"def run():\n{textwrap.indent(text, '  ')}\nrun()", {"T": NUMPY, "x": Window(x), "y": Window(expected)})
    try:
        run(kernel_source(text, PARAMETERS, f"1, threads={program.threads}"), device, on(device, x), y)
    except ValueError as error:
        if "brings shared memory" not in str(error):
            raise
        pytest.skip("this program needs more shared memory than the device has")
    np.testing.assert_array_equal(to_host(y), expected, textwrap.indent(text, "  "))

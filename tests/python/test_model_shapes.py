"""Shapes that vary or that depend on data, and outputs in the caller's arrays."""

import itertools
import os
import random

import bitlathe as bl
import numpy as np
import onnx
import pytest
from onnx_graphs import Net, assert_agrees, check_each, expected_of, parsed, session_of

FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
SIM = "sim:sm_80"
# Each segment is met at both ends and within, and some again after others.
LENGTHS = [5, 7, 2, 8, 3, 6, 4, 1, 16, 9, 12, 15, 0, 17, 32, 24, 31, 33, 5]


def extent(net, x, axis):
    return net.Shape(x, start=axis, end=axis + 1)


def positions(net, x, axis):
    return net.Range(0, net.Squeeze(extent(net, x, axis)), 1)


def windows(net, x):
    """As Swin pads to whole windows, and crops again."""
    length = extent(net, x, 2)
    padded = net.Pad(x, net.Concat([0], net.Mod(net.Neg(length), [4]), axis=0), 0.0, [2])
    return net.Slice(net.Reshape(net.Softmax(net.Reshape(padded, [0, 4, -1, 4])), [0, 4, -1]), [0], length, [2])


def resized(net, x, scale, **attributes):
    return net.Resize(x, "", np.float32([1, 1, scale]), **attributes)


# Each takes [batch, 4, length], with at least so long a length.
VARYING = {
    "strided convolution": (3, lambda net, x: net.Conv(x, net.normal(5, 4, 3), strides=[3], pads=[1, 0])),
    "same padding": (1, lambda net, x: net.Conv(x, net.normal(4, 1, 4), strides=[2], group=4, auto_pad="SAME_LOWER")),
    "transposed convolution": (1, lambda net, x: net.ConvTranspose(x, net.normal(4, 3, 3), strides=[2], pads=[1, 0])),
    "pool": (2, lambda net, x: net.AveragePool(x, kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1)),
    "slice to a bound": (0, lambda net, x: net.Slice(x, [3], [13], [2], [2])),
    "slice from the end": (0, lambda net, x: net.Slice(x, [-6], [-1], [2])),
    "slice backwards": (1, lambda net, x: net.Slice(x, [10], [-7], [2], [-3])),
    "halves": (2, lambda net, x: net.Concat(*net.Split(x, axis=2, num_outputs=2, outputs=2)[::-1], axis=2)),
    "reshape": (1, lambda net, x: net.Transpose(net.Reshape(net.Transpose(x), [2, -1, 2]))),
    "windows": (1, windows),
    "range": (0, lambda net, x: net.Gather(x, net.Range(1, net.Squeeze(extent(net, x, 2)), 3), axis=2)),
    "mean": (1, lambda net, x: net.Div(net.ReduceMean(x, [0, 2]), net.Sqrt(net.Cast(net.Size(x), to=FLOAT)))),
    "nearest": (2, lambda net, x: resized(net, x, 0.7)),
    "linear": (1, lambda net, x: resized(net, x, 1.5, mode="linear", coordinate_transformation_mode="align_corners")),
    "to a size": (1, lambda net, x: net.Resize(x, "", "", [6], axes=[2], mode="linear")),
    "reflection": (3, lambda net, x: net.Pad(x, [2, 1], "", [2], mode="reflect")),
    "running sum": (0, lambda net, x: net.CumSum(x, 2, reverse=1, exclusive=1)),
    "triangle": (0, lambda net, x: net.Trilu(net.MatMul(net.Transpose(x, perm=[0, 2, 1]), x), -3)),
    "contraction": (0, lambda net, x: net.MatMul(x, net.Transpose(x, perm=[0, 2, 1]))),
    "top": (3, lambda net, x: net.TopK(x, net.Div(extent(net, x, 2), [3]), outputs=2)[1]),
    "one hot": (1, lambda net, x: net.OneHot(net.ArgMax(x, axis=2), extent(net, x, 2), np.float32([0, 1]))),
    "choice by size": (0, lambda net, x: net.Where(net.Less(extent(net, x, 2), [6]), x, net.Neg(x))),
    "tile": (0, lambda net, x: net.Tile(x, net.Concat([1, 1], net.Min(extent(net, x, 2), [3]), axis=0))),
}


def check_lengths(name, device, lengths, folder):
    net, (least, build) = Net(folder), VARYING[name]
    path = net.save(build(net, net.input("x", net.normal(1, 4, 1), ["batch", 4, "length"])))
    batches = itertools.cycle([2, 3, 3, 2, 4, 2, 3, 1])
    check_each(path, ({"x": net.normal(next(batches), 4, n)} for n in lengths if n >= least), device)


@pytest.mark.parametrize("name", VARYING)
def test_an_operator_at_many_lengths(name, tmp_path):
    check_lengths(name, SIM, LENGTHS, tmp_path)


@pytest.mark.parametrize("name", ["strided convolution", "windows", "contraction"])
def test_one_segment_on_each_device(name, device, tmp_path):
    check_lengths(name, device, [12, 15, 9, 16, 10, 13], tmp_path)


def test_an_empty_batch(tmp_path):
    net = Net(tmp_path)
    x = net.Conv(net.input("x", net.normal(1, 2, 5), ["batch", 2, 5]), net.normal(4, 2, 3))
    path = net.save(net.Softmax(net.linear(net.Flatten(x), 12, 3)), net.ReduceSum(x, [0]))
    check_each(path, ({"x": net.normal(batch, 2, 5)} for batch in (0, 2, 3, 0, 1)))


def decoder(folder):
    """Attention with a cache, and a mask that is as long as the past and the tokens."""
    net = Net(folder)
    x = net.input("x", net.normal(1, 1, 16), ["batch", "tokens", 16])
    past = net.input("past", net.normal(1, 1, 16), ["batch", "past", 16])
    mask = net.input("mask", np.ones((1, 1), bool), ["batch", "total"])
    present = net.Concat(past, net.linear(x, 16, 16), axis=1)
    places = net.Unsqueeze(net.Add(positions(net, x, 1), extent(net, past, 1)), [1])
    seen = net.And(net.LessOrEqual(positions(net, mask, 1), places), net.Unsqueeze(mask, [1]))
    weights = net.Softmax(net.Where(seen, net.MatMul(x, net.Transpose(present, perm=[0, 2, 1])), -1e4))
    net.save(net.MatMul(weights, present), present)
    return net, present


def test_a_mask_of_the_past_and_the_tokens(tmp_path):
    net, _ = decoder(tmp_path)
    sizes = [(1, 0, 5), (1, 5, 1), (1, 6, 1), (1, 7, 1), (1, 8, 1), (2, 3, 4), (3, 8, 8), (2, 2, 2), (2, 14, 3)]
    runs = [
        {"x": net.normal(b, t, 16), "past": net.normal(b, p, 16), "mask": net.rng.random((b, p + t)) < 0.8}
        for b, p, t in [*sizes, (2, 9, 2), (2, 16, 8), (1, 0, 3), (2, 1, 1)]
    ]
    check_each(net.path, runs)
    model = bl.compile_model(net.path, SIM)
    for inputs in runs[4:8]:
        model.run(inputs)
    with pytest.raises(ValueError, match="5"):
        model.run(runs[7] | {"mask": np.ones((2, 5), bool)})


class OpenNet:
    """A random graph on tensors of four axes. An extent is a number, or a name that stands for some open one."""

    def __init__(self, net, seed):
        self.net, self.random, self.names = net, random.Random(seed), map(str, itertools.count())
        self.shape = self.random.sample(["a", self.random.choice("ab"), self.random.choice([1, 2, "b"]), 3], 4)
        self.tensors = [(net.input("x", net.normal(1), self.shape), self.shape)]
        steps = [self.transpose, self.reshape, self.merge, self.cut, self.pad, self.join, self.reduce, self.multiply]
        steps += [self.window, self.resize, self.gather, self.combine, self.cut]
        while len(self.tensors) < 8:
            x, shape = self.random.choice(self.tensors[-2:])
            shape = list(shape)
            self.tensors.append((self.random.choice(steps)(x, shape, self.random.randrange(4)), shape))

    def like(self, shape, but=None):
        fits = [(x, own) for x, own in self.tensors if all(own[i] == shape[i] for i in range(4) if i != but)]
        return self.random.choice(fits)[0]

    def some_extent(self):
        return extent(self.net, self.random.choice(self.tensors)[0], self.random.randrange(4))

    def transpose(self, x, shape, axis):
        order = self.random.sample(range(4), 4)
        shape[:] = [shape[i] for i in order]
        return self.net.Transpose(x, perm=order)

    def reshape(self, x, shape, axis):
        order = self.random.sample(range(4), 4)
        shape[:] = [shape[i] for i in order]
        return self.net.Reshape(x, self.net.Gather(self.net.Shape(x), order), allowzero=1)

    def merge(self, x, shape, axis):
        wanted = [extent(self.net, x, i) for i in range(4)]
        wanted[axis], wanted[axis - 1], shape[axis], shape[axis - 1] = [-1], [1], next(self.names), 1
        return self.net.Reshape(x, self.net.Concat(*wanted, axis=0))

    def cut(self, x, shape, axis):
        step, shape[axis] = self.random.choice([1, 1, 2, 3, -1, -2]), next(self.names)
        start = self.random.choice([[0], [0], [1], [-3], [-6], self.net.Neg(self.some_extent())])
        end = self.random.choice([[99], [99], [5], [-1], [11], self.some_extent()])
        if step < 0:
            start, end = end, self.random.choice([[-99], [-5], [0]])
        return self.net.Slice(x, start, end, [axis], [step])

    def pad(self, x, shape, axis):
        mode, shape[axis] = self.random.choice(["constant", "constant", "edge"]), next(self.names)
        after = self.random.choice([[2], self.net.Mod(self.some_extent(), [3])])
        return self.net.Pad(x, self.net.Concat([1], after, axis=0), 0.5, [axis], mode=mode)

    def join(self, x, shape, axis):
        parts, shape[axis] = [x, self.like(shape, but=axis)], next(self.names)
        return self.net.Concat(*self.random.sample(parts, 2), axis=axis)

    def reduce(self, x, shape, axis):
        kind = self.random.choice(["Softmax", "CumSum", "ReduceSum", "ReduceMax"])
        if not kind.startswith("Reduce"):
            return self.net.Softmax(x, axis=axis) if kind == "Softmax" else self.net.CumSum(x, axis)
        return self.net.Add(self.like(shape), getattr(self.net, kind)(x, [axis]))

    def multiply(self, x, shape, axis):
        other, shape[3] = self.net.Transpose(self.like(shape), perm=[0, 1, 3, 2]), shape[2]
        return self.net.MatMul(self.net.Tanh(x), self.net.Tanh(other))

    def window(self, x, shape, axis):
        options = {"kernel_shape": [3, 3], "strides": [1 + axis % 2, 1 + axis // 2], "pads": [1] * 4}
        shape[2:] = next(self.names), next(self.names)
        if isinstance(shape[1], int):
            return self.net.Conv(x, self.net.normal(shape[1], shape[1], 3, 3, scale=0.3), **options)
        kind = self.random.choice(["MaxPool", "AveragePool"])
        return getattr(self.net, kind)(x, ceil_mode=self.random.randrange(2), **options)

    def resize(self, x, shape, axis):
        scales, shape[axis] = np.ones(4, np.float32), next(self.names)
        scales[axis] = self.random.choice([2, 1.5, 0.75])
        return self.net.Resize(x, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")

    def gather(self, x, shape, axis):
        places = self.net.Range(0, self.net.Squeeze(self.some_extent()), self.random.choice([1, 2]))
        shape[axis] = next(self.names)
        return self.net.Gather(x, self.net.Mod(places, self.net.Max(extent(self.net, x, axis), [1])), axis=axis)

    def combine(self, x, shape, axis):
        places = self.net.Unsqueeze(positions(self.net, x, axis), [i for i in range(4) if i != axis])
        return self.net.Where(self.net.Less(places, self.some_extent()), self.net.Tanh(x), self.like(shape))


@pytest.mark.parametrize("seed", range(int(os.environ.get("BITLATHE_TEST_PROGRAMS", 24))))
def test_a_random_graph_with_open_extents(seed, tmp_path):
    """Runs in which a tensor is empty are left out, as onnxruntime refuses or leaves unwritten many of those."""
    net = Net(tmp_path, seed=seed)
    graph = OpenNet(net, seed)
    every = session_of(net.save(*(name for name, _ in graph.tensors)))

    def is_usable(inputs):
        try:
            return all(0 < tensor.size < 20000 for tensor in every.run(None, inputs))
        except Exception:
            return False

    sizes = [{"a": a, "b": graph.random.randint(2, 8)} for a in (5, 7, 2, 8, 3, 4, 6, 12, 9, 16, 11, 1)]
    runs = list(filter(is_usable, ({"x": net.normal(*(size.get(n, n) for n in graph.shape))} for size in sizes)))
    if not runs:
        pytest.skip("this graph is always empty")
    check_each(net.save(graph.tensors[-1][0], graph.tensors[4][0]), runs, SIM, 2e-4)


STAGED = {
    "nonzero": "p = Greater(x, zero)  i = NonZero(p)  t = Transpose(i)  g = GatherND(x, t)  y = Exp(g)",
    "compress": "s = ReduceSum<keepdims = 0>(x, one)  p = Greater(s, zero)  c = Compress<axis = 0>(x, p)  y = Neg(c)",
    "unique": "r = Round(x)  u, i, j, n = Unique(r)  f = Cast<to = 1>(n)  m = Mul(u, f)  y = Gather(m, j)",
    "slice": "a = ArgMax(x)  n = ReduceMax(a)  e = Squeeze(n, one)  s = Slice(x, one, e)  y = Concat<axis = 0>(s, x)",
    "range, twice": """a = Abs(x)  s = ReduceSum<keepdims = 0>(a)  f = Floor(s)  r = Range(zero, f, step)
        p = Cast<to = 9>(r)  i = NonZero(p)  y = Cast<to = 1>(i)""",
}


@pytest.mark.parametrize("name", STAGED)
def test_a_shape_that_depends_on_data(name, tmp_path):
    text = f"""staged (float[n, 3] x) => (y, z) <float zero = {{0}}, float step = {{1.5}}, int64[1] one = {{1}}> {{
        z = Tanh(x)  {STAGED[name]} }}"""
    rng = np.random.default_rng(0)
    runs = [rng.standard_normal((n, 3), np.float32) for n in (4, 4, 4, 7, 1, 12, 6, 6)]
    check_each(parsed(tmp_path, text), ({"x": x} for x in [*runs, np.zeros((3, 3), np.float32), runs[0]]))


def test_a_shape_that_is_an_input(tmp_path):
    path = parsed(tmp_path, "g (float[24] x, int64[3] s) => (y) { r = Reshape(x, s)  y = Softmax<axis = 1>(r) }")
    x = np.arange(24, dtype=np.float32) / 8
    shapes = [[2, 3, 4], [4, 2, 3], [3, 4, 2], [2, 6, 2], [-1, 3, 2], [1, 24, 1], [0, 1, -1], [2, -1, 3]]
    check_each(path, ({"x": x, "s": np.int64(shape)} for shape in shapes))
    model = bl.compile_model(path, SIM)
    for shape in shapes[:3]:
        model.run({"x": x, "s": np.int64(shape)})
    with pytest.raises(ValueError, match="24"):
        model.run({"x": x, "s": np.int64([3, 3, 3])})


def test_a_growing_cache_in_place(device, tmp_path):
    net, present = decoder(tmp_path)
    model, session = bl.compile_model(net.path, device), session_of(net.path)
    cache, past = np.full((2, 20, 16), 7, np.float32), 0
    for tokens in (3, 1, 1, 1, 1):
        inputs = {"x": net.normal(2, tokens, 16), "past": cache[:, :past], "mask": np.ones((2, past + tokens), bool)}
        expected, past = session.run(None, inputs), past + tokens
        results = model.run(inputs, out={present: (target := cache[:, :past])})
        assert results[present] is target and (cache[:, past:] == 7).all()
        assert_agrees(results, expected)


def test_a_fixed_cache_in_place_is_read_before_it_is_written(device, tmp_path):
    text = """g (float[2, 6, 4] cache, float[2, 1, 4] new, int64[2] at) => (before, next, after) {
        next = TensorScatter(cache, new, at)  after = Neg(next)  before = Sub(cache, after) }"""
    model, rng = bl.compile_model(parsed(tmp_path, text, 24), device), np.random.default_rng(0)
    cache = rng.standard_normal((2, 6, 4), np.float32)
    for at in ([0, 3], [5, 1]):
        old, wanted, new = cache.copy(), cache.copy(), cache[::-1, 2:3]
        wanted[[0, 1], at] = new[:, 0]
        results = model.run({"cache": cache, "new": new, "at": np.int64(at)}, out={"next": cache})
        assert_agrees(results, [old + wanted, wanted, -wanted], 0)


OVERLAPPING = {
    "itself": "y = Identity(a)",
    "transposed": "t = Transpose(a)  y = Add(t, b)",
    "product": "y = MatMul(a, b)",
    "appended": "h = Slice(b, zero, two)  y = Concat<axis = 0>(a, h)",
    "prepended": "h = Slice(b, zero, two)  y = Concat<axis = 0>(h, a)",
    "doubled": "t = Transpose(a)  y = Concat<axis = 1>(a, t)",
    "scattered": 'h = Slice(a, zero, two)  y = ScatterND<reduction = "add">(a, rows, h)',
    "staged": "s = ReduceMax<keepdims = 0>(b, zero)  p = Equal(s, s)  c = Compress<axis = 0>(a, p)  y = Add(c, b)",
}


@pytest.mark.parametrize("name", OVERLAPPING)
def test_any_overlap_and_strides_give_what_separate_arrays_would(name, tmp_path):
    """All three arrays are views of one buffer, of which nothing else may change."""
    text = f"""g (float[4, 4] a, float[4, 4] b) => (y)
        <int64[1] zero = {{0}}, int64[1] two = {{2}}, int64[2, 1] rows = {{1, 3}}> {{ {OVERLAPPING[name]} }}"""
    path, rng = parsed(tmp_path, text), np.random.default_rng(0)
    model, session = bl.compile_model(path, "cpu"), session_of(path)
    views = {
        "dense": lambda buffer, rows, columns: buffer[: rows * columns].reshape(rows, columns),
        "later": lambda buffer, rows, columns: buffer[8:][: rows * columns].reshape(rows, columns),
        "pitched": lambda buffer, rows, columns: buffer.reshape(8, 16)[:rows, :columns],
        "turned": lambda buffer, rows, columns: buffer.reshape(8, 16)[:columns, :rows].T,
        "backwards": lambda buffer, rows, columns: buffer.reshape(8, 16)[:rows, : 2 * columns : 2][::-1],
    }
    for first, target in itertools.product(["dense", "later", "pitched", "turned"], views):
        buffer = rng.standard_normal(128, np.float32)
        inputs, wanted = {"a": views[first](buffer, 4, 4), "b": views["later"](buffer, 4, 4)}, buffer.copy()
        (y,) = session.run(None, {name: array.copy() for name, array in inputs.items()})
        views[target](wanted, *y.shape)[...] = y
        model.run(inputs, out={"y": views[target](buffer, *y.shape)})
        np.testing.assert_allclose(buffer, wanted, atol=1e-5, err_msg=f"{first} into {target}")


def test_arrays_that_out_refuses(tmp_path):
    path = parsed(tmp_path, "g (float[2, 3] x) => (y, z) { y = Neg(x)  z = Abs(x) }")
    model, inputs = bl.compile_model(path, SIM), {"x": np.ones((2, 3), np.float32)}
    room = np.zeros((3, 3), np.float32)
    for out, words in [
        ({"w": room[:2]}, "there is no output 'w'"),
        ({"y": room}, r"'y' is float32 \[2, 3\], but its array in out is float32 \[3, 3\]"),
        ({"z": np.zeros((2, 3))}, "its array in out is float64"),
        ({"y": room[:2], "z": room[1:]}, "'y' and 'z' overlap"),
        ({"y": np.lib.stride_tricks.as_strided(room, (2, 3), (4, 4))}, "elements of the array for 'y' overlap"),
        ({"y": np.broadcast_to(room[:2], (2, 3))}, "read-only"),
        ([room[:2]], "must map names to arrays"),
    ]:
        with pytest.raises(bl.Error, match=words):
            model.run(inputs, out=out)
    assert not room.any()
    assert_agrees(model.run(inputs, out={"z": room[1:]}), expected_of(path, inputs))

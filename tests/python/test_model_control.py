"""Subgraphs, functions, recurrences, and the other operators that are more than one formula."""

import bitlathe as bl
import numpy as np
import pytest
from onnx_graphs import Net, assert_agrees, check, check_each, parsed

SIM = "sim:sm_80"


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_nested_branches_capture_values_and_differ_in_shape(tmp_path):
    """Both branches call a tensor `t`. The inner condition is computed by a kernel."""
    text = """g (float[n, 3] x, bool c) => (y) <float zero = {0}> {
        e = Exp(x)
        r = If(c) <then_branch = a () => (t) { t = Concat<axis = 0>(e, x) }, else_branch = b () => (u) {
            t = ReduceSum<keepdims = 0>(x)
            p = Greater(t, zero)
            u = If(p) <then_branch = c () => (v) { v = Mul(e, t) }, else_branch = d () => (v) { v = Transpose(e) }>
        }>
        y = Neg(r) }"""
    runs = [(True, 2, 1), (False, 2, 1), (False, 2, -1), (True, 5, 1), (False, 4, -1), (False, 5, 1)]
    check_each(parsed(tmp_path, text), ({"x": sign * abs(normal(n, 3)), "c": np.array(c)} for c, n, sign in runs))


def test_the_branch_that_is_not_taken_may_not_fit(tmp_path):
    """As PyTorch exports `squeeze`."""
    text = """g (float[n, 3] x) => (y) <int64[1] zero = {0}, int64[1] one = {1}> {
        n = Shape<end = 1>(x)
        c = Equal(n, one)
        y = If(c) <then_branch = a () => (t) { t = Squeeze(x, zero) },
                   else_branch = b () => (u) { u = Identity(x) }> }"""
    check_each(parsed(tmp_path, text), ({"x": normal(n, 3)} for n in (3, 1, 4, 0, 1)))


def test_a_loop_that_grows_its_state_and_stops_early(device, tmp_path):
    text = """g (float[2] x, int64 most, bool go, float bound) => (grown, sums) {
        grown, sums = Loop(most, go, x) <body = b (int64 i, bool c, float[n] s) => (bool more, float[m] t, float sum) {
            f = Cast<to = 1>(i)
            a = Add(x, f)
            t = Concat<axis = 0>(s, a)
            sum = ReduceSum<keepdims = 0>(t)
            more = Less(sum, bound) }> }"""
    runs = [(3, True, 99), (0, True, 99), (3, False, 99), (9, True, 10)]
    check_each(
        parsed(tmp_path, text),
        (
            {"x": np.float32([1, 2]), "most": np.array(n), "go": np.array(c), "bound": np.array(b, "f")}
            for n, c, b in runs
        ),
        device,
    )


def test_nested_loops_swap_their_states(tmp_path):
    text = """g (float[3] x, float[3] y, int64 n) => (p, q) <bool go = {1}> {
        w = Tanh(x)
        p, q = Loop(n, go, x, y) <
            body = outer (int64 i, bool c, float[3] a, float[3] b) => (bool c2, float[3] b2, float[3] r) {
            c2 = Identity(c)
            b2 = Identity(b)
            r = Loop(i, go, a) <body = inner (int64 j, bool d, float[3] s) => (bool d2, float[3] t) {
                d2 = Identity(d)
                m = Mul(s, w)
                t = Add(m, b) }> }> }"""
    check_each(parsed(tmp_path, text), ({"x": normal(3), "y": normal(4)[1:], "n": np.array(n)} for n in (4, 0, 1)))


SCAN = """g (float[2] first, float[2, n] x, float[n, 2] y) => (last, sums, rows) {
    w = Sigmoid(first)
    last, sums, rows = Scan(first, x, y) <num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_output_axes = [1, 0],
        scan_input_directions = [0, 1], scan_output_directions = [0, 1],
        body = b (float[2] s, float[2] u, float[2] v) => (float[2] t, float[2] sum, float[2] row) {
            m = Mul(s, w)
            t = Add(m, u)
            sum = Add(t, v)
            row = Identity(v) }> }"""


def test_a_scan_along_any_axis_in_either_direction(tmp_path):
    path = parsed(tmp_path, SCAN)
    check_each(path, ({"first": normal(2), "x": normal(2, n), "y": normal(n, 2)} for n in (3, 1, 6)))
    results = bl.compile_model(path, SIM).run({"first": normal(2), "x": normal(2, 0), "y": normal(0, 2)})
    assert_agrees(results, [normal(2), normal(2, 0), normal(0, 2)])


def function(name, text):
    return f'<domain: "local", opset_import: ["": 21, "local": 1]> {name} {text}\n'


def test_functions_pass_on_attributes_and_have_defaults(tmp_path):
    text = """g (float[2, 3] x, bool c) => (y, z) {
        t = local.outer<slope = 0.5>(x, c)  y = local.outer<slope = 2.0>(t, c)  z = local.inner(x) }"""
    text += function(
        "inner", "<a: float = 0.25> (x, low) => (y) { t = LeakyRelu<alpha: float = @a>(x) y = Clip(t, low) }"
    )
    text += function(
        "outer",
        """<slope> (x, c) => (y) { t = Constant<value_float = -0.3>()
        y = If(c) <then_branch = a () => (u) { u = local.inner<a: float = @slope>(x, t) },
                   else_branch = b () => (u) { u = Elu<alpha: float = @slope>(x) }> }""",
    )
    check_each(parsed(tmp_path, text), ({"x": normal(2, 3), "c": np.array(c)} for c in (True, False)))


def test_the_limits_of_functions(tmp_path):
    def nested(depth, last="y = Neg(x)", body="y = local.f{0}(x)"):
        functions = [
            function(f"f{i}", f"(x) => (y) {{ {body.format(i + 1) if i < depth else last} }}")
            for i in range(1, depth + 1)
        ]
        return parsed(tmp_path, "g (float[2] x) => (y) { y = local.f1(x) }" + "".join(functions))

    assert_agrees(bl.compile_model(nested(64), SIM).run({"x": normal(2)}), [-normal(2)])
    for depth, last in [(65, "y = Neg(x)"), (2, "y = local.f1(x)")]:
        with pytest.raises(ValueError, match="64"):
            bl.compile_model(nested(depth, last), SIM)


GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
RECURRENT = [
    ("RNN", "reverse", {"activations": ["LeakyRelu"], "activation_alpha": [0.3]}),
    ("RNN", "bidirectional", {"activations": ["Relu", "Tanh"], "clip": 0.8}),
    ("GRU", "forward", {"clip": 0.8}),
    ("GRU", "bidirectional", {"linear_before_reset": 1}),
    ("LSTM", "bidirectional", {}),
    ("LSTM", "reverse", {"input_forget": 1}),
    ("LSTM", "forward", {"clip": 0.8}),
]


def recurrent(net, operator, direction, attributes):
    """With biases, lengths, first states and peepholes. Returns a function that makes inputs."""
    sides, rows, states = 1 + (direction == "bidirectional"), 5 * GATES[operator], "hc"[: 1 + (operator == "LSTM")]
    inputs = [net.input("x", net.normal(1), ["steps", "batch", 3]), net.normal(sides, rows, 3, scale=0.5)]
    inputs += [net.normal(sides, rows, 5, scale=0.5), net.normal(sides, 2 * rows, scale=0.5)]
    inputs += [net.input("lengths", np.int32([1]), ["batch"])]
    inputs += [net.input(name, net.normal(1), [sides, "batch", 5]) for name in states]
    inputs += [net.normal(sides, 15)] * (operator == "LSTM")
    net.save(
        *getattr(net, operator)(*inputs, outputs=1 + len(states), hidden_size=5, direction=direction, **attributes)
    )
    return lambda steps, *lengths: {
        "x": net.normal(steps, len(lengths), 3),
        "lengths": np.int32(lengths),
        **{name: net.normal(sides, len(lengths), 5) for name in states},
    }


@pytest.mark.parametrize(("operator", "direction", "attributes"), RECURRENT)
def test_a_recurrent_layer(operator, direction, attributes, tmp_path):
    inputs = recurrent(net := Net(tmp_path), operator, direction, attributes)
    check_each(net.path, [inputs(4, 4, 1, 3), inputs(1, 1), inputs(6, 2, 5), inputs(3, 1, 2)])


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_regions_within_and_across_the_edges(ratio, mode, device, tmp_path):
    net = Net(tmp_path, 16 if device == "cpu" else 11)

    def regions(count, widest):
        corners = net.rng.uniform(-6, 20, (count, 2))
        boxes = np.hstack([corners, corners + net.rng.uniform(0, widest, (count, 2))]).astype(np.float32)
        boxes[:1, 2:] = boxes[:1, :2]
        return {"x": net.normal(2, 3, 9, 11), "boxes": boxes, "images": net.rng.integers(0, 2, count)}

    shapes = [None, ["n", 4], ["n"]]
    inputs = [net.input(*named, shape) for named, shape in zip(regions(1, 1).items(), shapes, strict=True)]
    y = net.RoiAlign(*inputs, output_height=2, output_width=3, sampling_ratio=ratio, mode=mode, spatial_scale=0.5)
    runs = [regions(*sizes) for sizes in [(5, 9), (7, 30), (6, 20), (0, 1)]]
    check_each(net.save(y), runs, device)


@pytest.mark.parametrize(("box", "image", "words"), [(np.nan, 0, "NaN"), (1e9, 0, "over 1024"), (3, -1, "outside")])
def test_a_bad_region(box, image, words, tmp_path):
    text = "g (float[2, 1, 4, 4] x, float[1, 4] boxes, int64[1] images) => (y) { y = RoiAlign(x, boxes, images) }"
    inputs = {
        "x": np.ones((2, 1, 4, 4), np.float32),
        "boxes": np.float32([[0, 0, box, 3]]),
        "images": np.int64([image]),
    }
    with pytest.raises(ValueError, match=words):
        bl.compile_model(parsed(tmp_path, text), SIM).run(inputs)


def test_a_sequence_of_no_length_keeps_its_state(tmp_path):
    inputs = recurrent(net := Net(tmp_path), "GRU", "bidirectional", {})(3, 0, 2)
    steps, last = bl.compile_model(net.path, SIM).run(inputs).values()
    assert not steps[:, :, 0].any() and (last[:, 0] == inputs["h"][:, 0]).all()


@pytest.mark.parametrize("length", [4, -1])
def test_a_length_outside_the_steps(length, tmp_path):
    inputs = recurrent(net := Net(tmp_path), "GRU", "reverse", {})(3, 2, length)
    with pytest.raises(ValueError, match="outside"):
        bl.compile_model(net.path, SIM).run(inputs)
    path = parsed(tmp_path, "g (float[3, 2] x, int64[2] n) => (y) { y = ReverseSequence(x, n) }")
    with pytest.raises(ValueError, match="outside"):
        bl.compile_model(path, SIM).run({"x": normal(3, 2), "n": np.int64([2, length])})


def test_lengths_that_follow_from_a_shape(tmp_path):
    text = """g (float[n, 2] x) => (y) <int64[1] two = {2}> {
        n = Shape<end = 1>(x)  lengths = Expand(n, two)  y = ReverseSequence(x, lengths) }"""
    check_each(parsed(tmp_path, text), ({"x": normal(n, 2)} for n in (3, 5, 2, 8)))


def test_a_recurrent_layer_with_no_steps(tmp_path):
    net = Net(tmp_path)
    x, h = net.input("x", normal(0, 2, 3)), net.input("h", normal(1, 2, 5))
    path = net.save(*net.GRU(x, normal(1, 15, 3), normal(1, 15, 5), "", "", h, hidden_size=5, outputs=2))
    assert_agrees(bl.compile_model(path, SIM).run(net.inputs), [normal(0, 1, 2, 5), normal(1, 2, 5)])


def test_a_long_running_sum_is_exact(device, tmp_path):
    net = Net(tmp_path)
    x = net.input("x", net.rng.integers(-(2**40), 2**40, (1031, 2)))
    path = net.save(net.CumSum(x, 0), net.CumSum(x, 0, exclusive=1, reverse=1))
    forwards, backwards = bl.compile_model(path, device).run(net.inputs).values()
    np.testing.assert_array_equal(forwards, net.inputs["x"].cumsum(0))
    np.testing.assert_array_equal(backwards, forwards[-1] - forwards)


@pytest.mark.parametrize("largest", [0, 1])
def test_the_top_of_short_and_long_axes_with_ties(largest, tmp_path):
    net = Net(tmp_path)
    x, k = net.input("x", normal(1), [2, "n", 2]), net.input("k", np.int64([1]))
    values, indices = net.TopK(net.Round(x), k, axis=1, largest=largest, outputs=2)
    sizes = [(128, 5), (129, 5), (1000, 1000), (300, 0), (7, 7)]
    check_each(net.save(net.Neg(values), indices), ({"x": 3 * normal(2, n, 2), "k": np.int64([k])} for n, k in sizes))


def test_the_statistics_of_random_operators(tmp_path):
    net, count, odds = Net(tmp_path), 8000, np.float32([0.1, 0.2, 0.7])
    path = net.save(
        net.RandomUniform(shape=[count], low=-1.0, high=3.0, seed=1.0),
        net.RandomNormalLike(net.input("x", normal(count)), mean=2.0, scale=3.0, seed=2.0),
        net.Bernoulli(net.input("p", np.tile(np.float32([0, 0.3, 1]), (count, 1))), seed=3.0),
        net.Multinomial(np.log(odds)[None] + 5, sample_size=count, seed=4.0),
    )
    uniform, bell, coins, choices = bl.compile_model(path, SIM).run(net.inputs).values()
    np.testing.assert_allclose(np.histogram(uniform, 4, (-1, 3))[0] / count, 0.25, atol=0.02)
    np.testing.assert_allclose(
        [(bell < 2 + 3 * z).mean() for z in (-2, -1, 0, 1)], [0.023, 0.159, 0.5, 0.841], atol=0.02
    )
    np.testing.assert_allclose(coins.mean(0), [0, 0.3, 1], rtol=0.06)
    np.testing.assert_allclose(np.bincount(choices[0]) / count, odds, atol=0.02)
    assert np.abs(np.corrcoef([uniform, np.roll(uniform, 1), bell, coins[:, 1]]) - np.eye(4)).max() < 0.05


def test_a_seed_repeats_the_series_of_runs_on_each_device(device, tmp_path):
    net = Net(tmp_path)
    free = net.RandomUniform(shape=[16])
    path = net.save(net.RandomUniform(shape=[16], seed=7.0), free, net.RandomUniform(shape=[16]), net.Neg(free))
    models = bl.compile_model(path, SIM), bl.compile_model(path, device)
    first, second = (np.array([list(model.run({}).values()) for _ in range(2)]) for model in models)
    assert (first[:, 0] == second[:, 0]).all() and (first[:, 1] == -first[:, 3]).all()
    assert len({row.tobytes() for row in [*first[:, :3].reshape(6, 16), *second[:, 1]]}) == 8


def test_each_turn_of_a_loop_draws_anew(tmp_path):
    text = """g (int64 n) => (y) { y = Loop(n, "") <body = b (int64 i, bool c) => (bool d, float[4] r) {
        d = Identity(c)  r = RandomNormal<shape = [4], seed = 1.0>() }> }"""
    assert len(np.unique(bl.compile_model(parsed(tmp_path, text), SIM).run({"n": np.array(5)})["y"])) == 20


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_scatters_that_name_a_place_many_times(reduction, device, tmp_path):
    net = Net(tmp_path)
    x, updates = net.input("x", net.normal(5, 6)), net.input("u", 1 + net.normal(40, 6, scale=0.2))
    places = net.input("i", net.rng.integers(-4, 4, (40, 6)))
    rows = net.ScatterND(x, net.Slice(places, [0], [1], [1]), updates, reduction=reduction)
    check(net.save(net.ScatterElements(x, places, updates, reduction=reduction), rows), net.inputs, device)


def test_one_of_the_values_stays_in_a_place_that_is_named_twice(tmp_path):
    path = parsed(tmp_path, "g (float[3] x, int64[3] i, float[3] u) => (y) { y = ScatterElements(x, i, u) }")
    y = bl.compile_model(path).run({"x": np.zeros(3, "f"), "i": np.int64([2, 0, -1]), "u": np.float32([1, 2, 3])})["y"]
    assert y.tolist() in ([2, 0, 1], [2, 0, 3])


@pytest.mark.parametrize(
    "attributes",
    [
        {"group": 2, "strides": [2, 3], "dilations": [2, 1], "pads": [1, 0, 2, 1], "output_padding": [1, 2]},
        {"group": 4, "strides": [2, 2], "dilations": [3, 2]},
        {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
        {"strides": [2, 2], "auto_pad": "SAME_LOWER", "group": 2},
        {"strides": [3, 2], "output_shape": [11, 9]},
    ],
    ids=str,
)
def test_a_transposed_convolution(attributes, tmp_path):
    net = Net(tmp_path)
    x, bias = net.input("x", net.normal(2, 4, 4, 5)), net.normal(3 * attributes.get("group", 1))
    check(net.save(net.ConvTranspose(x, net.normal(4, 3, 3, 2), bias, **attributes)), net.inputs, SIM)


def test_a_transposed_convolution_that_needs_negative_pads_is_refused(tmp_path):
    net = Net(tmp_path)
    y = net.ConvTranspose(net.input("x", net.normal(1, 1, 3)), net.normal(1, 1, 1), strides=[3], auto_pad="SAME_UPPER")
    with pytest.raises(ValueError, match="negative pads"):
        bl.compile_model(net.save(y), SIM)


@pytest.mark.parametrize("rows", [2, "rows"])
def test_a_saved_model_holds_codes_in_place_of_its_matrices(rows, tmp_path):
    """It has two stages, with a matrix in each."""
    net = Net(tmp_path)
    x = net.MatMul(net.input("x", net.normal(2, 256), [rows, 256]), net.normal(256, 256))
    kept = net.Compress(x, net.Greater(net.ReduceMax(x, [1], keepdims=0), 0.0), axis=0)
    model = bl.compile_model(net.save(net.Gemm(kept, net.normal(256, 256), transB=1)), SIM, weights="int4")
    runs = [{"x": net.normal(count, 256)} for count in (2, 2 if rows == 2 else 9)]
    model.run(runs[0])
    model.save(tmp_path / "saved")
    assert (tmp_path / "saved").stat().st_size < net.path.stat().st_size / 2
    bl.load_model(tmp_path / "saved", SIM).save(tmp_path / "again")
    for inputs in runs:
        for name in ("saved", "again"):
            assert_agrees(bl.load_model(tmp_path / name, SIM).run(inputs), model.run(inputs).values(), 0)


def test_a_saved_model_with_initializers_that_are_unused_or_in_branches(tmp_path):
    text = """g (float[3] x, bool c) => (y) <string[1] label = {"a"}, float[0] none = {}> {
        y = If(c) <then_branch = a () => (t) <float[3] w = {1, 2, 3}> { t = Add(x, w) },
                   else_branch = b () => (t) <float[3] w = {4, 5, 6}> { t = Mul(x, w) }> }"""
    bl.compile_model(parsed(tmp_path, text), SIM).save(tmp_path / "saved")
    model = bl.load_model(tmp_path / "saved", SIM)
    results = [model.run({"x": np.ones(3, np.float32), "c": np.array(c)})["y"].tolist() for c in (True, False)]
    assert results == [[2, 3, 4], [4, 5, 6]]

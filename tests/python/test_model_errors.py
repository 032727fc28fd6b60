"""Models and inputs that are refused."""

import bitlathe as bl
import numpy as np
import onnx
import pytest
from conftest import command
from onnx_graphs import Net, check, kernels_of


@pytest.fixture
def net(tmp_path):
    made = Net(tmp_path)
    made.input("x", made.normal(2, 3, 4, 4))
    return made


def test_all_that_is_not_supported_is_in_one_message(net):
    first = net.Det(net.Det(net.Pad("x", [0] * 8, mode="mirror")))
    outputs = (
        first,
        net.Relu("x", slope=2),
        net.Erf(net.Cast("x", to=onnx.TensorProto.DOUBLE)),
        net.Mine("x", domain="org"),
    )
    net.Unused("x")
    with pytest.raises(ValueError) as caught:
        bl.compile_model(net.save(*outputs))
    assert [line.strip() for line in str(caught.value).splitlines()[1:]] == [
        "Erf: it is not supported for float64",
        "Pad with mode = mirror",
        "the attribute 'slope' of Relu",
        "the operator Det (2 times)",
        "the operator org.Mine",
    ]


FAULTS = {
    "has a cycle": lambda net: net.Relu(net.Add("x", "t1.0")),
    "it uses 'y', but nothing defines that": lambda net: net.Relu("y"),
    "Add 't0.0': the shapes [2, 3, 4, 4] and [5] cannot be broadcast": lambda net: net.Add("x", net.normal(5)),
    "[2, 3, 4, 4] cannot be multiplied by [1, 4]": lambda net: net.MatMul("x", net.normal(1, 4)),
    "filters of [4, 2, 1, 1] in 1 groups": lambda net: net.Conv("x", net.normal(4, 2, 1, 1)),
    "a window of [9, 9] does not fit": lambda net: net.MaxPool("x", kernel_shape=[9, 9]),
    "its strides are [0, 1]": lambda net: net.MaxPool("x", kernel_shape=[1, 1], strides=[0, 1]),
    "cannot become [5, -1]": lambda net: net.Reshape("x", [5, -1]),
    "there is no axis 4 among 4": lambda net: net.Softmax("x", axis=4),
    "is no order of 4 axes": lambda net: net.Transpose("x", perm=[0, 1, 1, 2]),
    "the index 2 is outside an axis of extent 2": lambda net: net.Gather("x", 2),
    "up to 2^40 elements": lambda net: net.Expand("x", [2**50, 1, 1, 1, 1]),
    "its input 1 is missing": lambda net: net.MatMul("x"),
    "its inputs are float32 and int64": lambda net: net.Add("x", [1]),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_wrong_model(net, words):
    with pytest.raises(bl.Error) as caught:
        bl.compile_model(net.save(FAULTS[words](net)))
    assert words in str(caught.value)


def test_a_cut_or_changed_file_runs_or_is_refused(net):
    y = net.MaxPool(
        net.Conv(net.Pad("x", [0, 0, 1, 1] * 2), net.normal(2, 3, 1, 1), strides=[2, 1]), kernel_shape=[2, 2]
    )
    whole, refused = net.save(net.Softmax(net.Slice(net.Reshape(y, [2, -1]), [1], [9], [1]))).read_bytes(), 0
    for size in range(0, len(whole) - 30, 7):
        net.path.write_bytes(whole[:size])
        with pytest.raises(bl.Error, match="model.onnx"):
            bl.compile_model(net.path, "sim:sm_80")
    for place, byte in zip(net.rng.integers(0, len(whole), 90), net.rng.integers(0, 12, 90), strict=True):
        net.path.write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :])
        try:
            bl.compile_model(net.path, "sim:sm_80")
        except bl.Error as error:
            refused += 1
            assert not isinstance(error, bl.errors.CompileError), error
    assert refused > 30


def test_external_data_must_lie_in_the_model_s_folder(net, tmp_path):
    path = net.save(net.linear("x", 4, 300), save_as_external_data=True, location="weights é.bin")
    check(path, net.inputs, "sim:sm_80")
    model = onnx.load(path, load_external_data=False)
    entries = {entry.key: entry for entry in model.graph.initializer[0].external_data}
    for key, value, words in [
        ("offset", "9999999", "lies outside"),
        ("location", "other.bin", "other.bin"),
        ("location", "../weights.bin", "not within the model's folder"),
        ("location", str(tmp_path / "weights é.bin"), "not within the model's folder"),
    ]:
        entries[key].value = value
        path.write_bytes(model.SerializeToString())
        with pytest.raises(bl.Error, match=words):
            bl.compile_model(path)


def test_wrong_inputs(tmp_path):
    net = Net(tmp_path)
    model = bl.compile_model(
        net.save(y := net.Gather(net.normal(5, 3), net.input("i", np.int64([[1, 2]]), ["batch", 2])))
    )
    for inputs, words in [
        ({}, "the input 'i' is missing"),
        ({"I": np.int64([[1, 2]])}, "there is no input 'I'; the model's inputs are i"),
        ({"i": np.int32([[1, 2]])}, "i is int32, but the model takes int64"),
        ({"i": np.int64([1, 2])}, r"i has shape \[2\], but the model takes \[batch, 2\]"),
        ({"i": np.int64([[1, 5]])}, "an index lies outside"),
        ({"i": [[1, 2]]}, "must be a NumPy"),
    ]:
        with pytest.raises(bl.Error, match=words):
            model.run(inputs)
    assert model.run({"i": np.int64([[1, -5]])})[y].shape == (1, 2, 3)
    assert model.run({"i": np.zeros((0, 2), np.int64)})[y].shape == (0, 2, 3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"weights": "int9"}, "no weight format"),
        ({"dtype": "int8"}, "must be float32"),
        ({"device": "tpu"}, "no device"),
    ],
)
def test_wrong_options(net, options, words):
    with pytest.raises(bl.Error, match=words):
        bl.compile_model(net.save("x"), **options)


def test_the_command_keeps_what_it_reads(net):
    path = net.save(net.Neg("x"))
    assert "would replace the source" in command("run", path, "-o", path).stderr
    assert "no input of the model has a dimension called 'batch'" in command("run", path, "--dim", "batch=2").stderr


def test_a_long_chain(tmp_path):
    net = Net(tmp_path)
    x, constant = net.input("x", net.normal(4, 6)), net.normal(40, 6)
    for _ in range(1500):
        x = net.Reshape(net.Transpose(net.Neg(x)), [4, 6])
        constant = net.Neg(constant)
    check(net.save(x, constant), net.inputs, "sim:sm_80", 0)


def test_a_failed_run_names_extents_that_disagree(tmp_path):
    net = Net(tmp_path)
    model = bl.compile_model(net.save(net.Add(*(net.input(name, net.normal(2), ["n"]) for name in "ab"))))
    with pytest.raises(ValueError, match="n is 2 in a, but 3 in b"):
        model.run({"a": net.normal(2), "b": net.normal(3)})


def test_an_onnx_file_is_no_saved_model(net):
    with pytest.raises(ValueError, match="needs compile_model"):
        bl.load_model(net.save(net.Relu("x")))


def test_a_saved_model_that_is_cut_short_says_so(net, tmp_path):
    saved = tmp_path / "saved"
    bl.compile_model(net.save(net.Relu("x"))).save(saved)
    saved.write_bytes(saved.read_bytes()[:20])
    with pytest.raises(ValueError, match="truncated"):
        bl.load_model(saved)


@pytest.mark.parametrize("operator", ["Gather", "GatherElements"])
@pytest.mark.parametrize("size", [1, 5])
def test_an_index_out_of_range_is_an_error_and_the_device_goes_on(operator, size, device, tmp_path):
    net = Net(tmp_path)
    x, positions = net.input("x", np.full(size, 3, "f")), net.input("positions", np.int64([0, 7]))
    model = bl.compile_model(net.save(y := getattr(net, operator)(net.Neg(x), positions)), device)
    with pytest.raises(ValueError, match="an index lies outside|index 7"):
        model.run(net.inputs)
    np.testing.assert_array_equal(model.run(net.inputs | {"positions": np.int64([0, -1])})[y], [-3, -3])


def test_a_constant_index_out_of_range(tmp_path):
    net = Net(tmp_path)
    path = net.save(net.Gather(net.Neg(net.input("x", np.float32([3]))), np.int64([0, 7])))
    with pytest.raises(ValueError, match="an index lies outside|index 7"):
        bl.compile_model(path).run(net.inputs)


def test_a_chain_of_series_is_cut_into_short_kernels(tmp_path):
    """A compiler's time grows faster than a loop's length."""
    net = Net(tmp_path)
    y, expected = net.input("x", x := net.normal(100)), x
    for _ in range(300):
        y, expected = net.Tanh(y), np.tanh(expected)
    np.testing.assert_allclose(bl.compile_model(net.save(y)).run(net.inputs)[y], expected, rtol=1e-4)
    assert max(kernel["source"].count("tanh") for kernel in kernels_of(net.path)) <= 20

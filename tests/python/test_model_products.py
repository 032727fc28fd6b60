"""The ways in which a model's products are rewritten: Winograd's algorithm, codes, aligned images and overlaps."""

from pathlib import Path

import bitlathe as bl
import numpy as np
import pytest
from conftest import need, python
from onnx_graphs import Net, assert_agrees, check, check_each, expected_of, kernels_of
from reference import on, to_host


def convolution(net, image, taps, dilation=1):
    w = net.normal(40, 96, *taps, scale=0.05)
    pads = [dilation * (size // 2) for size in taps] + [1] * len(taps)
    x = net.input("x", net.normal(1, 96, *image))
    return net.Relu(net.Conv(x, w, net.normal(40), pads=pads, dilations=[dilation] * len(taps)))


@pytest.mark.parametrize(
    ("image", "taps", "dilation"), [((9, 14), (3, 3), 1), ((21, 3), (7, 1), 1), ((131,), (11,), 3), ((70,), (4,), 1)]
)
def test_winograd_s_algorithm(image, taps, dilation, tmp_path):
    net = Net(tmp_path)
    check(net.save(convolution(net, image, taps, dilation)), net.inputs)
    assert [kernel["sizes"][0] for kernel in kernels_of(net.path) if "sizes" in kernel] == [3 + min(max(taps), 4)]


def check_codes(folder, device, depth):
    """The codes are extreme, so that a sum of two products would not fit 16 bits."""
    net, expected, outputs = Net(folder), [], []
    for i, (left, right) in enumerate([(np.uint8, np.int8), (np.int8, np.uint8)]):
        a, b = (
            net.rng.choice(np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 3], dtype), shape)
            for dtype, shape in ((left, (13, depth)), (right, (depth, 70)))
        )
        zeros = net.rng.integers(0, 100, 70).astype(right)
        outputs.append(net.MatMulInteger(net.input(f"a{i}", a), net.input("b", b) if i else b, left(5), zeros))
        expected.append((np.int32(a) - 5) @ (np.int32(b) - zeros))
    np.testing.assert_equal(list(bl.compile_model(net.save(*outputs), device).run(net.inputs).values()), expected)
    assert [kernel["kind"] for kernel in kernels_of(net.path, "--device", device)].count("product") == 2


@pytest.mark.parametrize("depth", [37, 2112])
def test_codes_are_multiplied_exactly(depth, device, tmp_path):
    check_codes(tmp_path, device, depth)


@pytest.mark.parametrize("level", ["scalar", "avx2"])
def test_codes_and_attention_on_a_lower_instruction_set(level, tmp_path):
    script = f"""
        import sys; sys.path.append({str(Path(__file__).parent)!r})
        from pathlib import Path
        from test_chains import Net, check, masked, two_products
        from test_model_products import check_codes
        check_codes(Path({str(tmp_path)!r}), "cpu", 37)
        net = Net(Path({str(tmp_path)!r}))
        check(two_products(net, masked(21, 100), 21, 100), net.inputs)
    """
    done = python(script, BITLATHE_TARGET=f"cpu:{level}")
    if "lacks those instructions" in done.stderr:
        pytest.skip(f"this processor has no {level}")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("seed", range(16))
def test_a_convolution_of_any_shape(seed, tmp_path):
    """Its filters may end within a panel, its groups be narrow, and its outer taps never meet the image."""
    net = Net(tmp_path, seed=seed)
    groups, channels, filters = (
        int(net.rng.choice(counts)) for counts in ([1, 1, 3], [3, 4, 16], [1, 4, 24, 40, 72, 100])
    )
    taps, dilations, strides = (net.rng.integers(1, most, 2).tolist() for most in (5, 9, 4))
    reaches = [(count - 1) * apart for count, apart in zip(taps, dilations, strict=True)]
    before = [int(net.rng.integers(0, reach + 3)) for reach in reaches]
    pads = before + [max(reach - pad, 0) for reach, pad in zip(reaches, before, strict=True)]
    x = net.Relu(net.input("x", net.normal(1, groups * channels, 5, 6), [1, groups * channels, "height", 6]))
    w = net.normal(groups * filters, channels, *taps)
    y = net.Conv(x, w, net.normal(len(w)), group=groups, pads=pads, dilations=dilations, strides=strides)
    check_each(net.save(y), ({"x": net.normal(1, groups * channels, height, 6)} for height in (5, 2, 8)), "cpu")


@pytest.mark.parametrize("stride", [1, 2])
def test_an_image_is_copied_into_whole_runs(stride, tmp_path):
    net = Net(tmp_path)
    net.save(net.convolved(net.input("x", net.normal(2, 3, 9, 11)), 3, 16, 7, strides=[stride] * 2))
    check(net.path, net.inputs, "sim:sm_90", 1e-2, dtype="float16")
    assert "Gathered" not in kernels_of(net.path, "--device", "sim:sm_90", "--dtype", "float16")[-1]["source"]


def test_only_independent_kernels_overlap(tmp_path):
    net = Net(tmp_path)
    x = net.input("x", net.normal(20, 32))
    q, k, v = (net.Relu(net.linear(x, 32, 32)) for _ in range(3))
    check(net.save(net.MatMul(net.Einsum(q, k, equation="id,jd->ij"), v)), net.inputs, "sim:sm_90")
    overlaps = ["F.go_on" in kernel["source"] for kernel in kernels_of(net.path, "--device", "sim:sm_90")]
    assert overlaps == [False, True, True, False]


@pytest.mark.parametrize("rows", [0, 300])
def test_pytorch_allocates_its_results_on_cuda(rows, tmp_path):
    device, torch, net = need("cuda"), pytest.importorskip("torch"), Net(tmp_path)
    x = net.input("x", net.normal(rows, 64))
    model = bl.compile_model(net.save(net.Relu(x), net.IsNaN(x), net.Shape(x), net.Identity(x)), device)
    inputs = {"x": on(device, net.inputs["x"])}
    before = torch.cuda.memory_allocated()
    results = model.run(inputs, wait=False)
    assert torch.cuda.memory_allocated() - before >= sum(result.nbytes for result in results.values())
    assert_agrees({name: to_host(result) for name, result in results.items()}, expected_of(net.path, net.inputs))
    del results
    assert torch.cuda.memory_allocated() == before


def test_a_run_that_does_not_wait_reports_its_bad_index_later(device, tmp_path):
    net = Net(tmp_path)
    model = bl.compile_model(
        net.save(y := net.Gather(table := net.normal(5, 3), net.input("i", np.int64([1])))), device
    )
    results = [model.run({"i": on(device, np.int64([i]))}, wait=False)[y] for i in range(5)]
    model.wait()
    np.testing.assert_array_equal(np.vstack([*map(to_host, results)]), table)
    with pytest.raises(ValueError, match="an index lies outside"):
        model.run({"i": on(device, np.int64([5]))}, wait=False)
        model.wait()
    model.wait()

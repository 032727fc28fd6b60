"""What only a real GPU can show."""

import bitlathe as bl
import numpy as np
import pytest
from reference import Case, assert_product, on, random_x
from test_tiers import SIDE, save_layers, through


def test_work_is_ordered_on_the_callers_stream(torch_cuda):
    torch = torch_cuda
    w, values = Case(n=512, k=1032).make("cuda")
    sources, results = [on("cuda", random_x((4, 1033), "float16", seed)) for seed in range(2)], []
    torch.cuda.synchronize()
    for source in sources:
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros_like(source)
            torch.cuda._sleep(20_000_000)
            results.append(bl.matmul(x.copy_(source)[:, 1:], w).clone())
    torch.cuda.synchronize()
    for y, source in zip(results, sources, strict=True):
        assert_product(y, source[:, 1:], values)


@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "staged"])
def test_a_first_call_can_be_captured(torch_cuda, start):
    torch = torch_cuda
    w, values = Case("uint7", k=384, group=96).make("cuda")
    x = torch.zeros(13, 392, dtype=torch.bfloat16, device="cuda")[:, start : start + 384]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = bl.matmul(x, w)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_product(y, x, values)


@pytest.mark.parametrize("m", [1, 16, 40, 300])
def test_a_chain_of_overlapping_kernels_gives_the_same_bits_every_time(torch_cuda, m):
    torch = torch_cuda
    w = bl.quantize(torch.randn(2048, 2048, device="cuda") / 45, "int4")
    x, (a, b) = torch.randn(m, 2048, device="cuda").half(), torch.empty(2, m, 2048, device="cuda").half()
    expected = x
    for _ in range(4):
        expected = bl.matmul(expected, w)
        torch.cuda.synchronize()
    graph, other = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        for source, target in ((x, a), (a, b), (b, a), (a, b)):
            bl.matmul(source, w, out=target)
    for _ in range(250):
        with torch.cuda.stream(other):
            x @ x.T
        graph.replay()
        assert torch.equal(b, expected)


def test_an_output_of_more_than_2_to_the_31_elements(torch_cuda):
    w, values = Case(n=32768, k=128).make("cuda")
    x = torch_cuda.randn(66000, 128, device="cuda").half()
    assert_product(bl.matmul(x, w)[-3:], x[-3:], values)


def test_arrays_on_the_wrong_device(torch_cuda):
    w, _ = Case().make("cuda")
    with pytest.raises(ValueError, match="x is on cpu but the weight is on cuda:0"):
        bl.matmul(np.ones(256, np.float16), w)
    with pytest.raises(ValueError, match="x is on cuda:0 but the weight is on cpu"):
        bl.matmul(torch_cuda.ones(256, device="cuda"), w.to("cpu"))
    with pytest.raises(ValueError, match="no device cuda:99"):
        w.to("cuda:99")


def test_cupy(torch_cuda):
    cupy = pytest.importorskip("cupy")
    w, values = Case().make("cuda")
    x = random_x((3, 256), "float16")
    assert_product(bl.matmul(cupy.asarray(x), w).get(), x, values)


def test_a_graph_keeps_its_weight_until_it_is_gone(torch_cuda):
    torch = torch_cuda
    w, values = Case(n=8192, k=2048).make("cuda")
    x, size, graph = on("cuda", random_x((2, 2048), "float16")), w.nbytes, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = bl.matmul(x, w)
    del w
    litter = [bl.quantize(np.zeros((8192, 2048), "f"), "int4").to("cuda")]
    graph.replay()
    assert_product(y, x, values)
    before = torch.cuda.mem_get_info()[0]
    del graph
    for _ in range(100):  # the driver tells of a graph's end from a thread of its own
        litter[1:] = [Case().make("cuda")]
    assert torch.cuda.mem_get_info()[0] >= before + size // 2


@pytest.mark.parametrize("limit", [None, "110kB"])
def test_freeing_weights_leaves_a_capture_alone(torch_cuda, limit, tmp_path):
    torch = torch_cuda
    weights = bl.load(save_layers(tmp_path / "m.safetensors"), "cuda", memory_limit=limit)
    x, graph = on("cuda", random_x((1, SIDE), "float16")), torch.cuda.CUDAGraph()
    through(weights, x)
    with torch.cuda.graph(graph):
        y = x * 2
        weights.clear()
    graph.replay()
    assert torch.equal(y, x * 2)

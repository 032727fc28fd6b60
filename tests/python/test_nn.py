"""The operators and bl.nn.Linear behave as PyTorch's own."""

import copy
import io
import pickle

import bitlathe as bl
import pytest
from conftest import need, python
from reference import Case

torch = pytest.importorskip("torch")


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    torch.manual_seed(0)
    torch.compiler.reset()
    return need(request.param)


def layers(place, case=None):
    w, values = (case or Case(zeros="whole", shuffled=True)).make(place)
    dense = torch.nn.Linear(*values.shape[::-1], device=place)
    dense.weight.data = torch.from_numpy(values).to(place)
    return bl.nn.Linear(w, dense.bias.detach().clone().requires_grad_()), dense


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_low_rank_adapter_gets_its_gradients(place, compiled):
    ours, dense = layers(place)
    down, up = torch.randn(256, 4, device=place, requires_grad=True), torch.randn(4, 256, device=place) / 50

    def loss(layer, x):
        return layer(x + x @ down @ up).square().mean()

    own_loss = torch.compile(loss, fullgraph=True) if compiled else loss
    for x in (torch.randn(2, m, 256, device=place) for m in (3, 7)):
        wanted = torch.autograd.grad(loss(dense, x), [down, dense.bias])
        assert_close(torch.autograd.grad(own_loss(ours, x), [down, ours.bias]), wanted)


def test_a_batch_of_backward_passes(place):
    x = torch.randn(256, device=place)
    assert_close(*(torch.autograd.functional.jacobian(layer, x, vectorize=True) for layer in layers(place)))


def test_the_functions_compile_and_have_gradients(place):
    w = bl.quantize(torch.randn(3, 32, 32, device=place), "int4")
    square = bl.quantize(torch.randn(32, 32, device=place), "nf4")
    values, other = torch.from_dlpack(w.dequantize()), torch.from_dlpack(square.dequantize())
    ids = torch.tensor([[0, 2], [2, 2], [0, 0]], device=place)
    inputs = [torch.randn(shape, device=place, requires_grad=True) for shape in ((3, 32), (3, 2), (3, 32))]

    def ours(x, factors, bias):
        return bl.matmul(bl.experts(bl.experts(x, w, ids, bias=bias), w, ids, factors), square)

    def theirs(x, factors, bias):
        inner = torch.einsum("tk,tjnk->tjn", x, values[ids]) + bias[ids]
        return torch.einsum("tjk,tjnk,tj->tn", inner, values[ids], factors) @ other.T

    wanted = torch.autograd.grad(theirs(*inputs).sum() / 100, inputs)
    for function in (ours, torch.compile(ours, fullgraph=True, backend="aot_eager")):
        assert_close(torch.autograd.grad(function(*inputs).sum() / 100, inputs), wanted)


def test_opcheck(place):
    ours, stack = layers(place)[0], bl.quantize(torch.randn(3, 8, 256, device=place), "int4")
    x, ids = torch.randn(3, 256, device=place, requires_grad=True), torch.tensor([[0], [2], [1]], device=place)
    torch.library.opcheck(torch.ops.bitlathe.matmul, (x, ours.weight._number, 40, ours.bias, None, False, None))
    torch.library.opcheck(torch.ops.bitlathe.experts, (x, stack._number, 8, ids, x[:, :1].detach(), None, None))


def test_copies_and_state(place):
    ours, x = layers(place)[0], torch.randn(3, 256, device=place)
    model, file = torch.nn.Sequential(ours), io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    other = torch.nn.Sequential(layers(place, Case("nf4"))[0])
    other.load_state_dict(torch.load(file, weights_only=True))
    for same in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).cpu().to(place)):
        assert torch.equal(same(x), model(x)) and same[0].bias is not ours.bias
    assert model.half()(x.half()).dtype == ours.bias.dtype == torch.float16
    with torch.autocast(place, torch.bfloat16):
        assert model(x).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: {"bias": state["bias"]}, "Missing key.*codes"),
        (lambda state: state | {"other": state["bias"]}, "Unexpected key.*other"),
        (lambda state: {key: value for key, value in state.items() if key != "zeros"}, "zeros is missing"),
        (lambda state: layers("cpu", Case(k=128))[0].state_dict(), "size mismatch"),
    ],
)
def test_a_wrong_state_is_refused(change, words):
    ours = layers("cpu")[0]
    with pytest.raises(RuntimeError, match=words):
        ours.load_state_dict(change(ours.state_dict()))


def test_graphs_follow_a_new_weight(torch_cuda):
    ours, x = layers("cuda", Case())[0].requires_grad_(False).half(), torch.randn(3, 256, device="cuda").half()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ours(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, ours(x))
    compiled = torch.compile(ours, mode="reduce-overhead", fullgraph=True)
    for name in ("int4", "int3", "int5"):
        ours.load_state_dict(layers("cuda", Case(name))[0].state_dict())
        assert all(torch.equal(compiled(x), ours(x)) for _ in range(3))


def test_which_layers_are_quantized():
    shared, attention = torch.nn.Linear(32, 32), torch.nn.MultiheadAttention(32, 2)
    model = torch.nn.ModuleDict({"a": shared, "b": shared, "left": torch.nn.Linear(32, 8), "attention": attention})
    assert bl.nn.quantize_model(model, "int4", skip=["le*"]) is model
    assert isinstance(model.a, bl.nn.Linear) and model.a is model.b and model.a.bias is shared.bias
    assert isinstance(model.left, torch.nn.Linear) and isinstance(attention.out_proj, torch.nn.Linear)
    model.left.weight.data[1, 2] = torch.nan
    with pytest.raises(ValueError, match=r"left: a\[1, 2\] is nan"):
        bl.nn.quantize_model(model, "int4")


def test_patterns_add_to_what_is_left():
    def quantized(**patterns):
        layers = torch.nn.ModuleDict({name: torch.nn.Linear(16, 16) for name in ("up", "down", "gate", "lm_head")})
        bl.nn.quantize_model(torch.nn.Sequential(layers), "int4", **patterns)
        return [name for name, layer in layers.items() if isinstance(layer, bl.nn.Linear)]

    assert quantized(skip="down") == ["up"] and quantized(only="*", skip=["0.u?"]) == ["down", "gate", "lm_head"]
    with pytest.raises(ValueError, match="'donw' matches no layer"):
        quantized(skip="donw")


def test_what_cannot_be_followed_is_refused():
    ours, x = layers("cpu")[0], torch.ones(256)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ValueError, match="tangent"):
        ours(torch.autograd.forward_ad.make_dual(x, x))
    with pytest.raises(ValueError, match="cannot take a Weight"):
        ours.packed @ x


def test_two_processes_share_a_layer(tmp_path):
    source = f"""
        import os, sys
        rank = int(os.fork() == 0)
        import bitlathe as bl, datetime, torch
        limit = datetime.timedelta(seconds=100)
        torch.distributed.init_process_group("gloo", "file://{tmp_path}/meet", limit, rank=rank, world_size=2)
        torch.manual_seed(0)
        up, down = [bl.nn.quantize_model(torch.nn.Linear(*size), "uint4", 32) for size in ((64, 96), (96, 40))]
        x = torch.randn(2, 3, 64, requires_grad=True)

        def run(first, second):
            y = second(first(x).relu())
            return y, torch.autograd.grad(y.square().sum(), x)

        torch.testing.assert_close(run(up.shard(0, whole=False), down.shard(1, whole=False)), run(up, down))
        torch.testing.assert_close(run(up.shard(1), down.shard(0)), run(up, down))
        given, own = [up.shard(0).state_dict()], up.shard(0)
        torch.distributed.broadcast_object_list(given)
        try:
            own.load_state_dict(given[0])
        except RuntimeError as error:
            print(error, flush=True)
        print(up.shard(0).packed.shape, flush=True)
        torch.distributed.destroy_process_group()
        sys.exit(0 if rank else os.wait()[1] > 0)
    """
    done = python(source, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0 and done.stdout.count("(48, 64)") == 2, done.stderr
    assert done.stdout.count("are [0, 0, 2], but here [0, 1, 2]") == 1


def test_a_stored_graph_never_meets_another_weight(tmp_path):
    script = f"""
    import os, torch, bitlathe as bl
    x, path = torch.ones(2, 64), {str(tmp_path)!r} + "/{{}}.pt2"
    model = bl.nn.quantize_model(torch.nn.Sequential(torch.nn.Linear(64, 64)), "int4")
    print(model[0].weight._number)
    for strict in (False, True):
        if not os.path.exists(path.format(strict)):
            torch.export.save(torch.export.export(model, (x,), strict=strict), path.format(strict))
        try:
            print(torch.equal(torch.export.load(path.format(strict)).module()(x), model(x)))
        except bl.Error as error:
            print("another process" in str(error) and "refused")
    torch.compile(model, backend=lambda graph, _: print(graph.code) or graph)(x)
    """
    first, second = (python(script).stdout.splitlines() for _ in range(2))
    assert (first[1:3], second[1:3]) == (["True", "True"], ["refused", "refused"])
    assert first[0] in "".join(first[3:]) and first[3:] == second[3:], "equal graphs are what hits Inductor's cache"


def test_a_new_thread_keeps_to_pytorch_s_number_of_threads():
    script = """
    import os, threading, torch, bitlathe as bl
    torch.set_num_threads(1)
    w, x = bl.quantize(torch.ones(2048, 2048), "int4"), torch.ones(64, 2048)

    def count_new_threads():
        before = len(os.listdir("/proc/self/task"))
        bl.matmul(x, w)
        print(len(os.listdir("/proc/self/task")) - before)

    threading.Thread(target=count_new_threads).start()
    """
    done = python(script, OMP_NUM_THREADS="8")
    assert done.stdout == "0\n", done.stderr

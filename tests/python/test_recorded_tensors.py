"""PyTorch's tensors in a recorded list."""

import bitlathe as bl
import numpy as np
import pytest
from conftest import need
from reference import Case, assert_product, to_host

torch = pytest.importorskip("torch")


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    return need(request.param)


MOVES = {
    "resized": lambda tensor: tensor.resize_(4096, 256),
    "shared": lambda tensor: tensor.share_memory_(),
    "sent": lambda tensor: torch.multiprocessing.get_context("spawn").SimpleQueue().put(tensor),
    "given other data": lambda tensor: setattr(tensor, "data", tensor.clone()),
    "its base resized": lambda tensor: tensor.untyped_storage().resize_(1 << 22),
}


@pytest.mark.parametrize("name", MOVES)
@pytest.mark.parametrize("which", ["x", "out"])
def test_a_tensor_that_has_moved(name, which):
    w, x = Case().make("cpu")[0], torch.randn(2, 256)
    with bl.record() as commands:
        y = bl.matmul(x, w)
    commands.submit().wait()
    MOVES[name](x if which == "x" else y)
    with pytest.raises(ValueError, match=f"recorded as {which} has moved"):
        commands.submit()


READS = {
    "relu": torch.relu,
    "a view's sum": lambda y: y[1].sum(),
    "in a list": lambda y: torch.cat([y, y]),
    "a copy by reshape": lambda y: y.T.reshape(-1),
    "another dtype": lambda y: y.to(torch.float64),
    "a number": lambda y: y[0, 0].item(),
    "in place": lambda y: y.mul_(2),
}


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_operator_cannot_read_a_result(name, mode, place):
    w, x = Case().make(place)[0], torch.randn(2, 256, device=place)
    with pytest.raises(ValueError, match="only recorded"), mode(), bl.record(place):
        READS[name](bl.matmul(x, w))
    assert not torch.relu(bl.matmul(x, w)).isnan().any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_views_and_other_tensors_are_fine(mode, place):
    (w, values), x = Case(n=256).make(place), torch.randn(2, 256, device=place)
    with mode(), bl.record(place) as commands:
        inner = bl.nn.Linear(w)(x * 1)
        y = bl.matmul(inner.reshape(1, 2, 256).to(place).chunk(2, 1)[1], w, out=torch.zeros_like(inner)[:1, None])
    assert inner.isnan().all()
    commands.submit().wait()
    assert_product(y[0], inner[1:], values)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_result_is_nan_until_the_first_run(dtype):
    w, x = Case().make("cpu")[0], np.ones((2, 256), dtype)
    stack = bl.quantize(np.ones((2, 16, 256)), "int4")
    with bl.record() as commands:
        results = [bl.matmul(x, w), bl.experts(x, stack, np.zeros((2, 1), "i")), bl.einsum("ij->i", x)]
    assert all(np.isnan(to_host(y)).all() for y in results)
    commands.submit().wait()
    assert not any(np.isnan(to_host(y)).any() for y in results)


def test_a_numpy_view_of_a_tensor_that_has_moved():
    w, x = Case().make("cpu")[0], torch.randn(2, 256)
    with bl.record() as commands:
        bl.matmul(x.numpy()[:1], w)
    x.share_memory_()
    with pytest.raises(ValueError, match="recorded as x has moved"):
        commands.submit()


def test_a_step_that_is_not_replayed_is_an_error_once_its_input_changes():
    (w, values), x = Case().make("cpu"), torch.randn(2, 256)
    with bl.record() as commands:
        y = bl.matmul(x[:1].relu() * 2, w)
    commands.submit().wait()
    assert_product(y, x[:1].relu() * 2, values)
    x.normal_()
    with pytest.raises(ValueError, match="since PyTorch's relu read it"):
        commands.submit()

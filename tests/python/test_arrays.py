"""Arrays of PyTorch and of other DLPack libraries, on the host."""

import bitlathe as bl
import numpy as np
import pytest
from reference import Case, assert_product, random_x

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_torch_in_torch_out(dtype):
    w, values = Case().make("cpu")
    x, bias = torch.randn(2, 3, 256).to(dtype), torch.randn(40).to(dtype)
    y = bl.matmul(x, w, bias)
    assert y.dtype == dtype and isinstance(y, torch.Tensor)
    assert_product(y, x, values, bias)


def test_a_lazily_negated_tensor():
    w, values = Case().make("cpu")
    x = torch.randn(256, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    assert_product(bl.matmul(x, w), x.resolve_neg(), values)


def test_a_gradient_through_out_is_refused_not_dropped():
    layer = torch.nn.Linear(32, 8)
    x = torch.randn(2, 32, requires_grad=True)
    y = bl.matmul(x, bl.quantize(layer.weight, "int8"), layer.bias, out=torch.empty(2, 8))
    torch.testing.assert_close(y, layer(x), atol=0.02, rtol=0)
    with pytest.raises(bl.Error, match="no gradient"):
        (y.sum() + x.sum()).backward()


def test_tensors_without_plain_memory_are_refused():
    w, _ = Case().make("cpu")
    for x in (torch.empty(1, 256, device="meta"), torch.ones(1, 256).to_sparse()):
        with pytest.raises(bl.Error, match="meta|sparse"):
            bl.matmul(x, w)


def test_any_dlpack_array():
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    w, values = Case().make("cpu")
    x = random_x((3, 256), "float32")
    assert_product(np.from_dlpack(bl.matmul(Foreign(x), w)), x, values)

import bitlathe as bl
import numpy as np
import pytest
from conftest import python

W = bl.quantize(np.ones((8, 32), np.float32), "int4")
X = np.ones((2, 32), np.float32)
CODES = np.ones((4, 32), np.uint8)


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


CASES = [
    (lambda: bl.matmul(X[:, :31], W), ValueError, "x has K = 31 but the weight has K = 32"),
    (lambda: bl.matmul(np.ones((), np.float32), W), ValueError, "x has shape []"),
    (lambda: bl.matmul(X.astype(np.float64), W), TypeError, "x is float64"),
    (lambda: bl.matmul(X.astype(np.complex64), W), TypeError, "complex64"),
    (lambda: bl.matmul([1.0] * 32, W), TypeError, "not list"),
    (lambda: bl.matmul(X, X), TypeError, "w must be a Weight, not ndarray"),
    (lambda: bl.matmul(X, W, bias=X[0]), ValueError, "bias has shape [32] but the weight has N = 8"),
    (lambda: bl.matmul(X, W, out=X), ValueError, "out has shape [2, 32] but the result has shape [2, 8]"),
    (lambda: bl.matmul(X, W, out=np.broadcast_to(X[0, :8], (2, 8))), ValueError, "out is read-only"),
    (lambda: bl.matmul(X, W, out=np.lib.stride_tricks.as_strided(X.copy(), (2, 8), (4, 4))), ValueError, "may overlap"),
    (
        lambda: bl.matmul(X, W, out=X[:, :8].copy(), out_dtype=np.float16),
        TypeError,
        "out is float32 but out_dtype is float16",
    ),
    (lambda: bl.matmul(X, W, out_dtype="half a float"), TypeError, "half a float"),
    (lambda: bl.matmul(X, W, activations="int7"), ValueError, "activations is 'int7'"),
    (lambda: bl.matmul(X, bl.quantize(np.ones((2, 8, 32)), "int4")), ValueError, "[2, 8, 32]"),
    (lambda: bl.quantize(X, "int9"), ValueError, "no weight format 'int9'; the formats are uint1"),
    (lambda: bl.quantize(X, "e5m3"), ValueError, "no weight format 'e5m3'"),
    (lambda: bl.quantize(X, "mxfp4", 128), ValueError, "group_size is 128, but mxfp4 has groups of 32"),
    (lambda: bl.quantize(X * 1e5, "float16"), ValueError, "overflow float16"),
    (lambda: bl.codebook([1]), ValueError, "2 to 256 values, not 1"),
    (lambda: bl.codebook([1, np.inf]), ValueError, "entry 1 of the codebook is inf"),
    (lambda: bl.Weight.from_codes(CODES * 3, bl.codebook([1, 2, 4])), ValueError, "codes[0, 0] is 3"),
    (lambda: bl.warmup(W, -1), ValueError, "max_m is -1"),
    (lambda: bl.quantize(X, 4), TypeError, "not int 4"),
    (lambda: bl.quantize(X, "int4", 8), ValueError, "group_size is 8"),
    (lambda: bl.quantize(X, "int4", 32.0), TypeError, "not float 32.0"),
    (lambda: bl.quantize(X, "int4", 2**70), ValueError, str(2**70)),
    (lambda: bl.quantize(X[0], "int4"), ValueError, "shape [32]"),
    (lambda: bl.quantize(X[:0], "int4"), ValueError, "shape [0, 32]"),
    (lambda: bl.quantize(CODES, "int4"), TypeError, "a is uint8"),
    (lambda: bl.quantize(changed(X, (1, 7), np.nan), "int4"), ValueError, "a[1, 7] is nan"),
    (lambda: bl.quantize(changed(X, (0, 31), -np.inf), "int4"), ValueError, "a[0, 31] is -inf"),
    (lambda: bl.Weight.from_codes(changed(CODES, (3, 2), 16), "int4"), ValueError, "codes[3, 2] is 16"),
    (lambda: bl.Weight.from_codes(CODES.astype(np.int32), "int4"), TypeError, "codes is int32"),
    (
        lambda: bl.Weight.from_codes(CODES, "int4", np.ones((2, 4)), group_size=16),
        ValueError,
        "[2, 4], but codes of shape [4, 32] in groups of 16 need [4, 2]",
    ),
    (lambda: bl.Weight.from_codes(CODES, "int4", zeros=[1, 2, np.nan, 4]), ValueError, "zeros[2, 0] is nan"),
    (lambda: bl.Weight.from_codes(CODES, "int4", group_size=16, g_idx=[2] * 32), ValueError, "g_idx[0] is 2"),
    (lambda: bl.Weight.from_codes(CODES, "int4", global_scale=[1, 2]), ValueError, "global_scale has shape [2]"),
    (lambda: W.to("tpu"), ValueError, "no device 'tpu'"),
    (lambda: W.to("sim:sm_35"), ValueError, "sm_35"),
]


@pytest.mark.parametrize(("call", "kind", "words"), CASES, ids=[words for _, _, words in CASES])
def test_bad_input_is_named(call, kind, words):
    with pytest.raises(kind) as caught:
        call()
    assert isinstance(caught.value, bl.Error) and words in str(caught.value)


def test_import_needs_neither_torch_nor_cuda():
    done = python(
        """
        import sys
        sys.modules["torch"] = None
        import bitlathe as bl, numpy as np
        w = bl.quantize(np.ones((1, 16)), "int4")
        print(bl.matmul(np.ones(16, np.float32), w), "libcuda" in open("/proc/self/maps").read())
        w.to("cuda")
        """,
        CUDA_VISIBLE_DEVICES="",
    )
    assert done.stdout == "[16.] False\n" and "SystemFailure: CUDA" in done.stderr


@pytest.mark.parametrize(("name", "value"), [("BITLATHE_TARGET", "cpu:z80"), ("BITLATHE_NUM_THREADS", "many")])
def test_a_wrong_setting_is_named(name, value):
    done = python("import bitlathe as bl, numpy as np; bl.quantize(np.ones((1, 16)), 'int4')", **{name: value})
    assert name in done.stderr and value in done.stderr

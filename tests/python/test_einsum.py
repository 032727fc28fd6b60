import bitlathe as bl
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import on, to_host

EXTENTS = dict(zip("abcijkl", (2, 3, 1, 17, 20, 35, 4), strict=True))


def operands_for(equation, dtype=np.float32):
    rng = np.random.default_rng(0)
    terms = equation.partition("->")[0].replace("...", "ab").split(",")
    return [rng.integers(-3, 4, [EXTENTS[letter] for letter in term.strip()]).astype(dtype) for term in terms]


@pytest.mark.parametrize(
    "equation", ["ik,kj", "...ik, ...jk -> ...ji", "ik,k", "aibk,kjb->bjia", "ij,jk,kl->li", "ii", "i,j"]
)
def test_as_numpy(equation, device):
    arrays = operands_for(equation)
    result = bl.einsum(equation, *(on(device, array) for array in arrays), device=device)
    np.testing.assert_array_equal(to_host(result), np.einsum(equation, *arrays), strict=True)


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int32])
def test_other_types(dtype, device):
    a, b = operands_for("ik,kj", dtype)
    np.testing.assert_array_equal(bl.einsum("ik,kj", a, b, device=device), a @ b, strict=True)


TERMS = st.lists(st.sampled_from("abcijl"), max_size=3).map("".join)


@given(st.lists(TERMS, min_size=1, max_size=3), st.randoms(use_true_random=False))
def test_any_equation(terms, random):
    letters = sorted(set("".join(terms)))
    equation = f"{','.join(terms)}->{''.join(random.sample(letters, random.randint(0, min(len(letters), 3))))}"
    arrays = [np.asarray(array) for array in operands_for(equation)]
    np.testing.assert_array_equal(bl.einsum(equation, *arrays, device="sim:sm_80"), np.einsum(equation, *arrays))


@pytest.mark.parametrize(
    ("equation", "position"), [("aik,jk->aij", 1), ("jk,ka->ja", 0), ("ij,jk->ik", 1), ("ajk,aik->aij", 0)]
)
def test_a_weight_as_either_operand(equation, position, device):
    for sign in (1, -1):  # the second weight meets the first one's plan
        arrays = operands_for(equation)
        w = bl.quantize(sign * arrays[position], "int4", group_size=16)
        arrays[position] = np.asarray(w.dequantize())
        result = bl.einsum(equation, *(w.to(device) if i == position else on(device, a) for i, a in enumerate(arrays)))
        np.testing.assert_allclose(to_host(result), np.einsum(equation, *arrays), atol=1e-4)


@pytest.mark.parametrize(
    ("equation", "words"),
    [
        ("ik", "has 1 operands, but is given 2"),
        ("ik,jk", "'k' stands for both 35 and 20"),
        ("ikl,kj", r"do not fit the shape \[17, 35\]"),
        ("ik,kj->x", "no operand has it"),
        ("ik,kj->ii", "twice"),
        ("i1,1j", "only letters"),
    ],
)
def test_a_wrong_equation(equation, words):
    with pytest.raises(ValueError, match=words):
        bl.einsum(equation, *operands_for("ik,kj"))


def test_operands_of_two_types():
    a, b = operands_for("ik,kj")
    with pytest.raises(TypeError, match="float32 and float64"):
        bl.einsum("ik,kj", a, b.astype(np.float64))

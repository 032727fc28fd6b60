"""The layouts and portable bodies of AMD's and Intel's matrix instructions, against their makers' own descriptions."""

import numpy as np
import pytest
from kernel_text import kernel_source, run

# For a lane and one of its items: (i, k) of A, (j, k) of B and (i, j) of D. AMD's are as its matrix instruction
# calculator prints them, and Intel's follow cl_intel_subgroup_matrix_multiply_accumulate.
MFMA = lambda lane, item: (lane % 16, 4 * (lane // 16) + item)  # noqa: E731
WMMA = lambda lane, item: (lane % 16, item)  # noqa: E731
TABLES = {
    "gfx942": (64, (4, 4, 4), MFMA, MFMA, lambda lane, item: (4 * (lane // 16) + item, lane % 16)),
    "gfx1100": (32, (16, 16, 8), WMMA, WMMA, lambda lane, item: (2 * item + lane // 16, lane % 16)),
    "pvc": (16, (8, 16, 8), lambda lane, item: (item, lane), WMMA, lambda lane, item: (item, lane)),
    "dg2": (8, (16, 16, 8), lambda lane, item: (item // 2, 2 * lane + item % 2), WMMA, lambda lane, item: (item, lane)),
}
IMPORT = "from bitlathe.kernels.instructions.units import UNIT, own_place"


def places(card):
    lanes, counts, *tables = TABLES[card]
    return [np.broadcast_arrays(*table(*np.ogrid[:lanes, :count])) for table, count in zip(tables, counts, strict=True)]


@pytest.mark.parametrize("card", TABLES)
def test_the_layouts(card):
    body = """
        for which, layout in enumerate((UNIT.tokens, UNIT.rows, UNIT.accumulator)):
            for item in range(layout.inputs[0]):
                x[which, 0, T.lane(), item], x[which, 1, T.lane(), item] = own_place(layout, item)
    """
    x = np.zeros((3, 2, TABLES[card][0], 16), np.int32)
    run(kernel_source(body, "x: T.Tensor[T.int32, 4]", "1, threads=T.target.warp_size", IMPORT), f"sim:{card}", x)
    a, b, d = places(card)
    for found, expected in zip(x, (a, b, d[::-1]), strict=True):
        np.testing.assert_array_equal(found[..., : expected[0].shape[1]], expected)


@pytest.mark.parametrize("card", TABLES)
def test_the_portable_body(card):
    body = """
        counts = [layout.inputs[0] for layout in (UNIT.tokens, UNIT.rows, UNIT.accumulator)]
        own = [T.load(x[T.lane(), 0], x.dtype[count]) for x, count in zip((a, b, c), counts)]
        T.store(c[T.lane(), 0], UNIT.multiply(*own))
    """
    a, b, c = np.random.default_rng(0).integers(-9, 9, (3, 16, 16))
    in_a, in_b, in_d = map(tuple, places(card))
    arrays = np.float16(a[in_a]), np.float16(b[in_b]), np.float32(c[in_d])
    parameters = "a: T.Dense[T.float16, 2], b: T.Dense[T.float16, 2], c: T.Dense[T.float32, 2]"
    run(kernel_source(body, parameters, "1, threads=T.target.warp_size", IMPORT), f"sim:{card}", *arrays)
    np.testing.assert_array_equal(arrays[2], (c + a @ b.T)[in_d])


@pytest.mark.parametrize(
    ("call", "card"),
    [
        ("ptx.mma(T.float16[8](x[0]), T.float16[4](1), T.float32[4](0))", "gfx942"),
        ("amd.mfma(h, h, T.float32[4](0))", "sm_80"),
    ],
)
def test_an_instruction_for_other_warps_is_refused(call, card):
    before = "import bitlathe.kernels.instructions.ptx as ptx\nimport bitlathe.kernels.instructions.amd as amd"
    with pytest.raises(ValueError, match="needs warps of"):
        run(
            kernel_source(f"h = T.float16[4](1)\nx[1] = {call}[0]", before=before), f"sim:{card}", np.zeros(2, np.int32)
        )


@pytest.mark.parametrize("card", TABLES)
def test_a_reduction_on_any_number_of_lanes(card):
    x = np.arange(4 * 96, dtype=np.int32).reshape(4, 96)
    total = x.sum(1)
    source = kernel_source(
        "T.copy(T.sum(T.read(x[0, 0], (4, 96)), axis=1), x[0, 0])", "x: T.Tensor[T.int32, 2]", "1, threads=128"
    )
    run(source, f"sim:{card}", x)
    np.testing.assert_array_equal(x[:, 0], total)

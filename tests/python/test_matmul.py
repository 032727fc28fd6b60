"""One table of cases, on every device."""

import collections
import dataclasses
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import bitlathe as bl
import ml_dtypes
import numpy as np
import pytest
from bitlathe import _core
from bitlathe._arrays import borrow, result_like
from hypothesis import given
from hypothesis import strategies as st
from reference import (
    DTYPES,
    FORMATS,
    INTEGERS,
    K_QUANTS,
    Case,
    assert_product,
    has_matrix_units,
    is_nvidia,
    on,
    random_x,
    short,
    to_host,
    values_of,
)

SCHEMES = [
    *[Case(name, zeros="whole" if name.startswith("u") else None) for name in INTEGERS],
    *[Case(name, n=24) for name in FORMATS if name not in INTEGERS],
    Case("e2m1", group=16, scales=ml_dtypes.float8_e4m3fn, global_scale=True),
    Case("e3m2", group=32, zeros="whole", offsets=np.float16),
    Case("nf4", group=64, zeros="float", scales=np.float32, shuffled=True),
    *[
        Case("uint4", k=1100, group=group, zeros="whole")
        for group in (16, 17, 32, 48, 64, 96, 100, 256, 384, 512, None)
    ],
    *[Case(name, zeros=zeros, group=32) for name in ("int3", "uint8") for zeros in (None, "whole", "half", "float")],
    *[
        Case(scales=dtype)
        for dtype in (None, np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu)
    ],
    Case("uint2", group=16, zeros="whole"),
    Case("uint1", zeros="half"),
    Case("uint1", offsets=np.float16),
    Case("uint1", group=32, zeros="float", offsets=np.float16, global_scale=True),
    Case("uint5", group=32, offsets=np.float16),
    Case("int6", group=16, zeros="float", offsets=np.float32, global_scale=True),
    Case("uint4", k=512, zeros="whole", shuffled=True),
    Case("uint3", k=300, group=64, zeros="half", shuffled=True),
    *K_QUANTS.values(),
]
SHAPES = [
    (1, 1, 16),
    (7, 1, 16),
    (300, 104, 16),
    (0, 104, 2880),
    (1, 104, 2880),
    (7, 104, 7392),
    (1, 104, 10944),
    (7, 1, 10944),
    (300, 104, 2880),
    (3, 17, 1),
    (2, 33, 129),
]


def ways(device):
    """The dtypes of x, each with what it may be rounded to."""
    exact = [(dtype, None) for dtype in DTYPES]
    return [*exact, ("float32", "int8")] if not is_nvidia(device) else exact


def with_plan(x, w, plan):
    y = result_like(x, w.shape[0], None)
    _core.matmul(borrow("x", x), w._handle, borrow("y", y), None, None, False, 0, plan, None, 0, None, False, None)
    return y


@pytest.mark.parametrize("case", SCHEMES, ids=lambda case: "-".join(map(short, vars(case).values())))
def test_schemes(device, case):
    w, values = case.make(device)
    np.testing.assert_array_equal(to_host(w.dequantize()), values)
    listed = case.name.startswith(("codebook", "nf4", "float16"))
    for dtype, activations in ways(device):
        many = [(130, None)] if activations else [] if dtype == "float32" else [(70, None)]
        for m, out_dtype in [(1, "float32"), (5, "float32"), *many]:
            x = on(device, random_x((m, case.k), dtype))
            y = bl.matmul(x, w, activations=activations, out_dtype=out_dtype)
            assert_product(y, *case.operands(device, x, activations), listed=listed)


@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
def test_shapes(device, m, n, k):
    case = Case("uint4", n, k, zeros="whole")
    w, _ = case.make(device)
    for dtype, activations in ways(device):
        x, bias = on(device, random_x((m, k), dtype)), on(device, random_x(n, dtype, 1))
        y = bl.matmul(x, w, bias, activations)
        assert type(y) is type(x) and y.dtype == x.dtype
        assert_product(y, *case.operands(device, x, activations), bias)


@pytest.mark.parametrize("name", FORMATS, ids=short)
def test_every_code_comes_out_as_its_value(device, name):
    """The identity shows each weight. Those that are not finite get rows of their own, as they spoil a whole row."""
    values = values_of(name)
    codes = np.arange(0, len(values), 131 if name in DTYPES else 1).astype(np.uint16 if name in DTYPES else np.uint8)
    finite = np.isfinite(values[codes]) & ((np.abs(values[codes]) > 1e-30) | (values[codes] == 0))
    grid = np.random.default_rng(0).permutation(np.resize(codes[finite], 16 * 32)).reshape(16, 32)
    w = bl.Weight.from_codes(grid, name).to(device)
    for dtype in DTYPES:
        y = to_host(bl.matmul(on(device, np.eye(32, dtype=DTYPES[dtype])), w, out_dtype="float32"))
        rounds = has_matrix_units(device) and name.startswith(("codebook", "nf4", "float16"))
        np.testing.assert_array_equal(
            y, values[grid].T.astype(DTYPES[dtype] if rounds else np.float32).astype(np.float32)
        )
    special = codes[~np.isfinite(values[codes])]
    if len(special):
        w = bl.Weight.from_codes(special[:, None], name).to(device)
        for dtype in DTYPES:
            y = bl.matmul(on(device, np.ones(1, DTYPES[dtype])), w, out_dtype="float32")
            np.testing.assert_array_equal(to_host(y), values[special])


@pytest.mark.parametrize("name", [name for name in FORMATS if not name.startswith(("codebook", "nf4"))])
@pytest.mark.parametrize("group", [16, 128])
def test_int8_activations_lose_nothing_that_is_already_int8(name, group):
    w, values = Case(name, group=group, zeros="whole").make("cpu")
    for m in (1, 6, 130):
        x = np.random.default_rng(m).integers(-127, 128, (m, 256)).astype(np.float32)
        x[:, ::16] = 127
        assert_product(bl.matmul(x, w, activations="int8"), x, values)


@pytest.mark.parametrize(
    ("values", "step"), [([-1, -0.3, 0.31, 0.77], 1 / 127), ([-1, 0.001, 0.002, 1], 0), ([-1, -0.004, 0.5, 1], 0)]
)
@pytest.mark.parametrize("m", [1, 16])
def test_a_codebook_becomes_bytes_only_if_its_values_stay_apart(values, step, m):
    codes = np.arange(16 * 16, dtype=np.uint8).reshape(16, 16) // 3 % 4
    w = bl.Weight.from_codes(codes, bl.codebook(values))
    y = bl.matmul(np.eye(m, 16, dtype=np.float32), w, activations="int8")
    expected = np.float32(values)[codes].T[:m]
    np.testing.assert_allclose(y, np.round(expected / step) * step if step else expected, rtol=1e-6)


@pytest.mark.parametrize("name", ["int4", "int5", "uint5", "int6", "uint6", "int7", "int8", "e2m1", "e3m0", "nf4"])
@pytest.mark.parametrize("m", [2, 4, 130])
@pytest.mark.parametrize("group_size", [16, 32])
def test_extreme_levels_do_not_overflow_16_bit_sums(name, m, group_size):
    values = values_of(name)
    codes = np.uint8([[values.argmin()] * 64, [values.argmax()] * 64])
    x = np.float32([[127] * 64, [-127] * 64] * (m // 2))
    w = bl.Weight.from_codes(codes, name, scales=np.ones((2, 64 // group_size), np.float16), group_size=group_size)
    y = bl.matmul(x, w, activations="int8")
    np.testing.assert_allclose(y, x @ values[codes].T, rtol=1e-5)


@pytest.mark.parametrize(("k", "dtype"), [(328, "float16"), (8200, "bfloat16")])
def test_act_order_with_many_rows(gpu, k, dtype):
    """They are gathered in shared memory. The last group is padded."""
    w, values = Case(n=16, k=k, group=64, shuffled=True).make(gpu)
    x = on(gpu, random_x((65 if k > 1000 else 2300, k), dtype))
    assert_product(bl.matmul(x, w), x, values)


@pytest.mark.parametrize(("k", "group", "dtype"), [(1064, 64, "float16"), (4200, 128, "bfloat16"), (40, 16, "float16")])
def test_act_order_with_one_row(gpu, k, group, dtype):
    """On sm_90 the matmul gathers it, in each way to cut K."""
    w, values = Case(n=24, k=k, group=group, shuffled=True).make(gpu)
    x = on(gpu, random_x((1, k), dtype))
    assert_product(bl.matmul(x, w), x, values)
    plans = {(plan[3] * plan[8], plan[5]): plan for plan in _core.plans(w._handle, 1, dtype, False) if plan[0] == 3}
    for plan in list(plans.values())[: None if gpu == "cuda" else 6]:
        assert_product(with_plan(x, w, (5, *plan[1:6], 3, *plan[7:])), x, values)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (5, 23, 17), (270, 140, 200), (3, 700, 401)])
def test_dense_float32(m, n, k):
    x, w, y = random_x((m, k), "float32"), random_x((n, k + 3), "float32", 1)[:, 3:], np.zeros((m, n), np.float32)
    _core.dense_matmul(x.__dlpack__(), w.__dlpack__(), y.__dlpack__())
    assert_product(y, x, w)


@pytest.mark.parametrize("name", ["uint4", "int8", "e3m2"])
def test_many_panels_and_blocks_of_tokens(name):
    case = Case(name, n=300, k=1100, group=48, zeros="whole", offsets=np.float16, global_scale=True)
    w, values = case.make("cpu")
    x, bias = random_x((270, 1100), "float32"), random_x(300, "float32")
    for activations in (None, "int8"):
        assert_product(bl.matmul(x, w, bias, activations), *case.operands("cpu", x, activations), bias)
    x = random_x((270, 1100), "bfloat16")
    assert_product(bl.matmul(x, w, bias), x, values, bias)


@pytest.mark.parametrize("case", [Case("int8", k=1100), Case("uint2", k=1100, zeros="whole"), Case("nf4")])
def test_int8_sums_have_the_same_bits_in_tiles_and_in_vectors(case):
    w, _ = case.make("cpu")
    x = random_x((137, case.k), "float32")
    few = [bl.matmul(x[i : i + 3], w, activations="int8", batch_invariant=True) for i in range(0, 137, 3)]
    np.testing.assert_array_equal(bl.matmul(x, w, activations="int8", batch_invariant=True), np.concatenate(few))


@pytest.mark.parametrize(
    "case",
    [
        Case("int2", n=260, k=300),
        Case("ternary", n=256, group=None),
        Case("uint2", n=256, group=16, offsets=np.float32, shuffled=True),
        dataclasses.replace(K_QUANTS["Q2_K"], n=256),
    ],
    ids=lambda case: f"{case.name}-{case.group}",
)
def test_two_bits_for_few_tokens_and_many_rows(case):
    """AVX-512 looks their products up."""
    (w, values), x = case.make("cpu"), random_x((2, case.k), "float32")
    assert_product(bl.matmul(x, w), x, values)


@pytest.mark.parametrize("name", ["int2", "uint2"])
def test_a_zero_weight_of_two_bits_hides_a_large_x(name):
    codes, x = np.full((256, 128), name == "uint2", np.uint8), np.zeros((1, 128), np.float32)
    codes[:, 1], x[0, :2] = codes[:, 0] + 1, (1e6, 0.01)
    w = bl.Weight.from_codes(codes, name, zeros=np.ones((256, 1)) if name == "uint2" else None)
    assert (bl.matmul(x, w) == x[0, 1]).all()


@pytest.mark.parametrize("bits", range(1, 9))
def test_the_largest_int8_sums_do_not_saturate(bits):
    w = bl.Weight.from_codes(np.full((16, 64), 2**bits - 1, np.uint8), f"uint{bits}")
    y = bl.matmul(np.float32([[127] * 64, [-127] * 64]), w, activations="int8")
    np.testing.assert_array_equal(y, np.float32([[1], [-1]]) * np.full(16, 64 * 127 * (2**bits - 1)))


SEGMENTS = [(1,), (2,), (3, 4), (5, 8), (9, 16), (17, 32), (33, 49, 64), (65, 128), (129, 256), (257,)]


@functools.cache
def plans_of(gpu, sizes):
    """A weight for a segment, its values, and each of its plans with the sizes that have it."""
    k = 2056 if gpu == "cuda" or sizes[-1] <= 8 else 1032 if sizes[-1] <= 32 else 520
    w, values = Case("uint4", n=40, k=k, zeros="whole").make(gpu)
    sizes_of = collections.defaultdict(list)
    for m, invariant in itertools.product(sizes, (False, True)):
        for plan in _core.plans(w._handle, m, "float16", invariant):
            sizes_of[plan].append(m)
    return w, values, sizes_of


@pytest.mark.parametrize("sizes", SEGMENTS, ids=str)
def test_every_plan_of_each_segment(gpu, sizes):
    """A card runs a plan at each M that has it. The slow simulator runs it at one, in the first segment that has it."""
    w, values, sizes_of = plans_of(gpu, sizes)
    runs = [(plan, m) for plan, own in sizes_of.items() for m in set(own)]
    if gpu != "cuda":
        earlier = {plan for other in SEGMENTS if other < sizes for plan in plans_of(gpu, other)[2]}
        runs = [
            (plan, own[turn % len(own)])
            for turn, (plan, own) in enumerate(sizes_of.items())
            if turn < 2 or plan not in earlier
        ]
    assert len(runs) > 1

    def check(plan, m):
        x = on(gpu, random_x((m, w.shape[1]), "float16"))
        assert_product(with_plan(x, w, plan), x, values)

    with ThreadPoolExecutor(8 if gpu == "cuda" else 1) as pool:  # compiling takes most of the time
        list(pool.map(check, *zip(*runs, strict=True)))


@pytest.mark.parametrize("card", ["sim:sm_80", "sim:sm_90"])
@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (Case("uint4", zeros="whole"), "float16"),
        (Case("nf4", group=64, scales=np.float32), "bfloat16"),
        (Case("e2m1", group=16, scales=ml_dtypes.float8_e4m3fn, global_scale=True), "bfloat16"),
        (Case("uint3", group=32, zeros="float", offsets=np.float32), "float16"),
        (K_QUANTS["Q4_K"], "float16"),
        (Case("int8", group=None), "int8"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_planner_knows_how_much_shared_memory_a_kernel_takes(card, case, dtype):
    w, _ = dataclasses.replace(case, n=4096, k=1024).make(card)
    for m in (129,) if dtype == "int8" else (1, 8, 16, 32, 64, 257):
        plans = _core.plans(w._handle, m, dtype, False)
        for plan in {plans[0], plans[len(plans) // 2], plans[-1]}:
            expected, taken = _core.shared_sizes(w._handle, plan, dtype)
            assert taken <= expected <= taken + 8192, (m, plan)  # the compiler lets some arrays share their bytes


@pytest.mark.parametrize(
    ("m", "row_tiles", "plan"),
    [
        (140, 67, (2, 16, 4, 1, 1, 1, 3, 1, 1)),
        (1, 270, (3, 1, 1, 2, 1, 1, 3, 2, 1)),
        (2, 70, (3, 2, 1, 2, 1, 1, 3, 2, 1)),
        (9, 35, (3, 16, 1, 1, 1, 2, 3, 2, 1)),
    ],
    ids=["several jobs", "several exchanges", "spare blocks", "spare clusters"],
)
def test_more_or_fewer_jobs_than_blocks(gpu, m, row_tiles, plan):
    if gpu == "sim:sm_80":
        pytest.skip("only sm_90 has the persistent kernel")
    w, values = Case(n=16 * row_tiles - 8, k=136).make(gpu)
    x = on(gpu, random_x((m, 136), "float16"))
    assert_product(with_plan(x, w, plan), x, values)


def test_a_split_that_leaves_parts(gpu):
    w, values = Case("e2m1", n=24, k=1040, group=16, global_scale=True).make(gpu)
    host = random_x((11, 1040), "bfloat16")
    host[3, 0], host[3, -1] = np.inf, np.nan
    x, bias, y = on(gpu, host), on(gpu, random_x((24,), "float32")), on(gpu, np.zeros((11, 48), "f"))[:, ::2]
    plan, given = (1, 16, 4, 1, 2, 3, 3, 1, 1), [borrow("", array) for array in (x, y, bias)]
    _core.matmul(given[0], w._handle, *given[1:], None, False, 0, plan, None, 0, None, False, None)
    assert np.isnan(to_host(y)[3]).all()
    assert_product(to_host(y)[4:], host[4:], values, to_host(bias))


def test_no_split_where_m_has_no_bound():
    w, _ = Case(n=16, k=4096).make("sim:sm_80")
    assert [max(plan[5] for plan in _core.plans(w._handle, m, "float16", False)) for m in (64, 2049)] == [8, 1]


@pytest.mark.parametrize("group", [16, 48, 256, 384, 640, None])
def test_scale_blocks_of_any_span_in_deep_stages(gpu, group):
    w, values = Case(n=20, k=2600, group=group).make(gpu)
    x = on(gpu, random_x((2, 2600), "float16"))
    plans = _core.plans(w._handle, 2, "float16", False)
    for plan in {plan[3] * plan[8]: plan for plan in plans}.values():
        assert_product(with_plan(x, w, plan), x, values)


VIEWS = {
    "every other column": lambda a: a[0, :5, ::2],
    "transposed": lambda a: a[0, :160, :5].T,
    "broadcast row": lambda a: (
        a[0, :1, :160].expand(5, 160) if hasattr(a, "expand") else np.broadcast_to(a[0, 0, :160], (5, 160))
    ),
    "odd start": lambda a: a[0, 1:6, 3:163],
    "wide rows": lambda a: a[0, :5, :160],
    "one row": lambda a: a[0, 0, :160],
    "ragged batch": lambda a: a[:, :3, :160],
    "swapped batch": lambda a: a[:, :3, :160].swapaxes(0, 1),
    "empty batch": lambda a: a[:, :0, :160],
}


@pytest.mark.parametrize("view", VIEWS)
def test_strides_of_x(device, view):
    w, values = Case(k=160).make(device)
    x = VIEWS[view](on(device, random_x((2, 160, 320), "float16")))
    assert_product(bl.matmul(x, w), x, values)


def test_reversed_unaligned_and_big_endian_x():
    w, values = Case().make("cpu")
    x = random_x((3, 256), "float32")
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    fields = np.zeros(x.shape, [("x", np.float32), ("other", np.uint8)])
    fields["x"] = x
    for same in (x[::-1, ::-1].copy()[::-1, ::-1], unaligned, x.astype(">f4"), fields["x"]):
        np.testing.assert_array_equal(bl.matmul(same, w), bl.matmul(x, w))
    assert_product(bl.matmul(x, w), x, values)


def test_a_strided_out_is_written_and_nothing_else(device):
    w, values = Case().make(device)
    x, whole = on(device, random_x((2, 3, 256), "float16")), on(device, np.full((2, 4, 81), 7, np.float16))
    out = whole[:, :3, 1::2]
    assert bl.matmul(x, w, out=out) is out
    assert_product(out, x, values)
    assert (whole[:, 3] == 7).all() and (whole[:, :, ::2] == 7).all()


def test_out_may_be_x(device):
    w, values = Case(n=256).make(device)
    before = random_x((9, 256), "float16")
    x = on(device, before.copy())
    assert_product(bl.matmul(x, w, out=x), before, values)


@pytest.mark.parametrize("k", [100, 104, 128])
def test_nan_stays_in_its_row(device, k):
    case = Case(k=k, group=32, zeros="float")
    w, _ = case.make(device)
    for dtype, activations in ways(device):
        padded = np.full((4, k + 8), np.nan, DTYPES[dtype])
        padded[:3, :k] = random_x((3, k), dtype)
        padded[1, 5] = np.nan
        y = to_host(bl.matmul(on(device, padded)[:3, :k], w, activations=activations))
        assert np.isnan(y[1].astype(np.float32)).all()
        assert_product(y[::2], *case.operands(device, padded[:3:2, :k], activations))


def test_batch_invariance(device):
    w, _ = Case(n=24, k=1024).make(device)
    for dtype, activations in ways(device):
        x = on(device, random_x((301, 1024), dtype))
        whole, alone, some = (
            to_host(bl.matmul(rows, w, activations=activations, batch_invariant=True, out_dtype="float32"))
            for rows in (x, x[300:], x[280:])
        )
        np.testing.assert_array_equal(alone, whole[300:])
        np.testing.assert_array_equal(some, whole[280:])


@pytest.mark.parametrize(
    "case", [Case(n=24, k=3700), dataclasses.replace(K_QUANTS["Q4_K"], n=24)], ids=["split", "Q4_K"]
)
def test_batch_invariance_in_16_bits(gpu, case):
    w, values = case.make(gpu)
    x = on(gpu, random_x((2100 if gpu == "cuda" else 140, case.k), "float16"))
    whole = to_host(bl.matmul(x, w, batch_invariant=True))
    assert_product(whole[:140], x[:140], values)
    for m in (1, 2, 9, 17, 40, 64, 100, 200, 600) if gpu == "cuda" else (1, 17):
        np.testing.assert_array_equal(to_host(bl.matmul(x[-m:], w, batch_invariant=True)), whole[-m:])


@pytest.mark.parametrize(("size", "scale"), [(3e4, 1e-6), (1e-4, 1e6), (1, 1e-9)])
@pytest.mark.parametrize("m", [1, 70])
def test_nothing_overflows_float16_on_the_way(device, size, scale, m):
    scales = np.full((16, 2), scale, ml_dtypes.bfloat16)
    w = bl.Weight.from_codes(
        np.full((16, 64), 127, np.uint8), "int8", scales, group_size=32, global_scale=1e-2 / (size * scale)
    ).to(device)
    x = on(device, np.full((m, 64), size, np.float16))
    assert_product(bl.matmul(x, w), x, to_host(w.dequantize()))


@pytest.mark.parametrize("m", [1, 70])
def test_nvfp4_keeps_both_levels_of_scales(device, m):
    sixes, ones = np.full((1, 32), 7, np.uint8), np.full((1, 32), 2, np.uint8)
    w = bl.Weight.from_codes(sixes, "nvfp4", np.uint8([[0x7E, 0x7E]]), global_scale=1 / 2688).to(device)
    assert (to_host(bl.matmul(on(device, np.ones((m, 32), np.float16)), w)) == 32).all()
    w = bl.Weight.from_codes(ones, "nvfp4", np.uint8([[0x01, 0x7E]])).to(device)
    first_block = np.repeat([[1, 0]] * m, 16, axis=1).astype(ml_dtypes.bfloat16)
    assert (to_host(bl.matmul(on(device, first_block), w)) == 0.03125).all()


def test_scales_too_far_apart_for_float16(device):
    scales = np.float32([[1e-7], [1e4]])
    w = bl.Weight.from_codes(np.ones((2, 128), np.uint8), "int4", scales).to(device)
    x = on(device, np.full((70, 128), 2**-6, np.float16) * np.float16([[1], [4096]] * 35))
    np.testing.assert_allclose(to_host(bl.matmul(x, w))[:2].ravel()[1:3], [2e4, 8192e-7], rtol=1e-3)


def test_an_infinity_in_x_stays_one(device):
    w = bl.Weight.from_codes(np.ones((1, 32), np.uint8), "int4").to(device)
    for dtype in DTYPES.values():
        assert to_host(bl.matmul(on(device, np.array([np.inf] + [1] * 31, dtype)), w)) == np.inf


def test_k_smaller_than_a_tile(device):
    w = bl.Weight.from_codes(np.ones((16, 16), np.uint8), "int4").to(device)
    for dtype, activations in ways(device):
        y = bl.matmul(on(device, np.ones((1, 16), DTYPES[dtype])), w, activations=activations)
        np.testing.assert_array_equal(to_host(y).astype(np.float32), np.full((1, 16), 16))


@given(
    st.builds(
        Case,
        st.sampled_from(INTEGERS) | st.sampled_from(FORMATS),
        st.integers(1, 70),
        st.integers(1, 600),
        st.none() | st.integers(16, 300),
        zeros=st.sampled_from([None, "whole", "float"]),
        shuffled=st.booleans(),
    ),
    st.integers(0, 70),
)
def test_any_case(device, case, m):
    w, values = case.make(device)
    x = on(device, random_x((m, case.k), "float16"))
    assert_product(bl.matmul(x, w), x, values)
    np.testing.assert_array_equal(w.to("cpu").dequantize(), values)


@pytest.mark.parametrize("m", [8, 32])
def test_an_offset_that_cancels_most_of_a_value(device, m):
    scales, offsets = np.full((16, 1), 0.1, np.float16), np.full((16, 1), -0.79, np.float16)
    w = bl.Weight.from_codes(np.full((16, 128), 8, np.uint8), "uint4", scales, offsets=offsets).to(device)
    y = to_host(bl.matmul(on(device, np.ones((m, 128), DTYPES["bfloat16"])), w))
    np.testing.assert_allclose(y.astype(np.float32), 128 * (8 * float(scales[0, 0]) + float(offsets[0, 0])), rtol=2**-7)


def test_small_codes_beside_one_large_scale(device):
    codes = np.random.default_rng(0).integers(28, 36, (16, 128), np.uint8)  # about 0.01
    scales = np.float16([[1.1]] * 15 + [[16384]])
    w = bl.Weight.from_codes(codes, "e5m2", scales).to(device)
    y = bl.matmul(on(device, np.eye(32, 128, dtype=np.float16)), w)
    np.testing.assert_allclose(to_host(y), (values_of("e5m2")[codes] * scales).T[:32], rtol=2**-10)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_block_of_zeros_does_not_change_the_kernel(dtype):
    a = random_x((16, 256), "float32")
    usual = _core.plans(bl.quantize(a, "mxfp4").to("sim:sm_90")._handle, 4096, dtype, False)
    a[3, :128] = 0
    assert _core.plans(bl.quantize(a, "mxfp4").to("sim:sm_90")._handle, 4096, dtype, False) == usual


@pytest.mark.parametrize("card", ["sm_80", "sm_86", "sm_90"])
@pytest.mark.parametrize("name", ["uint1", "int8", "float16"])
def test_the_largest_scale_blocks_have_a_plan_at_every_m(card, name):
    for group in (16, 32, 64, 128):
        w, _ = Case(name, n=16, group=group, scales=np.float32, zeros="float", offsets=np.float32).make(f"sim:{card}")
        assert all(
            _core.plans(w._handle, 2**s, "bfloat16", invariant) for s in range(13) for invariant in (False, True)
        )

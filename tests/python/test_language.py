import bitlathe as bl
import bitlathe.lang as T
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_text import HEAD, kernel_source, run
from reference import on, to_host

FACTORS = (2, 3.5)


def weighted(value):
    return sum(value * factor for factor in FACTORS)


@bl.kernel
def scale(x: T.Tensor[T.any, 1], bias: T.Tensor[T.float32, 1], shift: T.float32, threads: T.const = 32):
    assert bias is None or bias.shape == x.shape
    with T.grid(T.cdiv(len(x), threads), threads=threads) as block:
        for i in range(block * threads + T.thread_index(), min((block + 1) * threads, len(x)), T.block_size()):
            x[i] = weighted(x[i]) + shift + (0 if bias is None else bias[i])


def test_a_decorated_function_takes_what_it_uses_along(device):
    x = on(device, np.arange(70, dtype=np.float16))
    scale(x, None, 1, device=device)
    scale(x[::2], on(device, np.ones(35, np.float32)), 0.5, threads=8, device=device)
    expected = np.arange(70) * 5.5 + 1
    expected[::2] = expected[::2] * 5.5 + 1.5
    np.testing.assert_allclose(to_host(x), expected, rtol=2e-3)


def test_defaults_are_those_of_the_definition():
    def adder(amount):
        def add(value, amount=amount):
            return value + amount

        return add

    kernels, add_three, lowest = [], adder(3), -np.inf
    for size, dtype in ((16, T.float16), (32, T.float32)):
        is_half = dtype == T.float16

        @bl.kernel
        def fill(y: T.Tensor[T.float32, 1], value: T.const = size, halved: T.const = is_half):
            with T.grid(1):
                y[0] = max(add_three(value / 2 if halved else value), lowest)

        kernels.append(fill)
    y = np.zeros(2, np.float32)
    for i, kernel in enumerate(kernels):
        kernel(y[i:], device="sim:sm_80")
    assert y.tolist() == [11, 35]


def test_two_functions_with_one_name_are_refused():
    def make():
        def weighted(value):
            return value

        return weighted

    other = make()

    @bl.kernel
    def both(y: T.Tensor[T.float32, 1]):
        with T.grid(1):
            y[0] = weighted(1) + other(1)

    with pytest.raises(ValueError, match="two different things by 'weighted'"):
        both(np.zeros(1, np.float32))


def test_integers_at_the_ends_of_their_range(device):
    body = """
        top = T.int32(x[0]) + 2147483643
        for i in range(top, top + 4, 3):
            x[0] += 1
        x[1] = T.cdiv(top, 1 << 20)
    """
    x = on(device, np.zeros(2, np.float32))
    run(kernel_source(body, "x: T.Tensor[T.float32, 1]", "1"), device, x)
    assert to_host(x).tolist() == [2, 2048]


def test_an_unsigned_index_past_2_to_the_31():
    x = np.zeros(2**31 + 2, np.uint8)
    run(kernel_source("x[T.uint32(x[0]) + 2**31 + 1] = 7", "x: T.Tensor[T.uint8, 1]", "1"), "cpu", x)
    assert x[-1] == 7


def test_a_launch_checks_its_arguments():
    x = np.zeros(4, np.float32)
    with pytest.raises(ValueError, match=r"test_language.py:\d+:5: .*bias.shape = \(3\), x.shape = \(4\)"):
        scale(x, x[:3], 0)
    with pytest.raises(TypeError, match="bias is float64 but must be float32"):
        scale(x, np.zeros(4), 0)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="x is read-only"):
        scale(x, None, 0)


PROGRAM = """
total, pair = a, (1, b)
for i in range(a % 5, -2, -1):
    if i % 2 == 0 and not b < 0 <= a:
        total += i * pair[i & 1]
    elif i > 2:
        pair = (pair[1], total // 3)
    else:
        total = -total ^ ~b
while total > 10 or total < -10:
    total >>= 1
result = max(total, abs(pair[0]) if a in (1, 2, b) else sum(v * j for j, v in enumerate(pair) if j)) + {}
"""
LEAVES = st.sampled_from(["a", "b", "3", "-7"])
EXPRESSIONS = st.recursive(
    LEAVES,
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from(["+", "-", "&", "|", "^", "<", "==", "and", "or"]), inner)
        | st.builds("({} {} ({} | 1))".format, inner, st.sampled_from(["//", "%", "*"]), LEAVES)
    ),
    max_leaves=6,
)


@settings(max_examples=8)
@given(EXPRESSIONS)
def test_a_kernel_computes_what_python_does(device, expression):
    program = PROGRAM.format(expression)
    pairs = np.random.default_rng(0).integers(-9, 10, (40, 2))
    x = on(device, np.zeros((40, 3), np.float32) + np.pad(pairs, ((0, 0), (0, 1))).astype(np.float32))
    body = f"a, b = T.int32(x[block, 0]), T.int32(x[block, 1]){program}x[block, 2] = result"
    run(kernel_source(body, "x: T.Tensor[T.float32, 2]", "40"), device, x)
    for (a, b), got in zip(pairs.tolist(), to_host(x)[:, 2], strict=True):
        names = {"a": a, "b": b}
        exec(program, names)
        assert got == names["result"]


def test_casts_round_and_saturate(device):
    values = np.float32([0, -1.5, 2.5, 300, -1e10, np.nan, 65520, 1e-7, 1 + 2**-11])
    x = on(device, np.stack([values] * 3, axis=1))
    body = (
        "x[block, 0] = T.int8(x[block, 0])\nx[block, 1] = T.float16(x[block, 1])\nx[block, 2] = T.bfloat16(x[block, 2])"
    )
    run(kernel_source(body, "x: T.Tensor[T.float32, 2]", "9"), device, x)
    np.testing.assert_array_equal(to_host(x)[:, 0], [0, -1, 2, 127, -128, 0, 127, 0, 1])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(to_host(x)[:, 1], values.astype("float16"))
    np.testing.assert_array_equal(to_host(x)[:, 2], values.astype("bfloat16").astype(np.float32))


MISTAKES = {
    "x[0] = y": "the name 'y' is not defined",
    "x[0, 0] = 1": "x has 1 axes but is given 2 indices",
    "x[0] = (1, 2": "never closed",
    "x[0] = 1 << 40": "does not fit in int32",
    "x[0] = T.nothing": "no attribute 'nothing'",
    "x[0] = x[1] + T.uint32(1)": "no common type",
    "x[0] = x[1] < T.uint64(1)": "no common type",
    "x[0] = 0 < abs(x[1]) < 2": "middle of a chain",
    "x[0] = lambda: 1": "'lambda' is Python that kernels do not have",
    "for i in range(4):\n    v = i\nx[0] = v": "set inside a run-time loop",
    "if x[0]:\n    v = 1\nx[0] = v": "only one side",
    "v = 0\nfor i in range(4):\n    v += 0.5": "'v' is int32 before this loop, and float32 inside it",
    "for i in range(4):\n    break": "cannot leave a run-time loop",
    "T.shared((1024, 1024), T.float32)[0, 0] = 1": "brings shared memory to 4194304 bytes",
    "def f():\n    return f()\nf()": "nested more than",
    "for i in T.unroll(10**9):\n    pass": "can be unrolled",
    "x[0] = " + "(" * 5000 + "1" + ")" * 5000: "nested more than",
    "x[0] = " + "1 + " * 5000 + "1": "nested more than",
    "t = (1,)\nfor i in T.unroll(99):\n    t = (t, t)": "a tuple may hold",
}


@pytest.mark.parametrize("body", MISTAKES, ids=lambda body: body[:40])
def test_a_mistake_is_shown_with_its_line(body):
    with pytest.raises(bl.errors.CompileError) as caught:
        run(kernel_source(body), "sim:sm_80", np.zeros(4, np.int32))
    first, _, caret = str(caught.value).splitlines()[:3]
    assert first.startswith("k.py:") and MISTAKES[body] in first and caret.strip() == "^"


def test_names_and_assembly_stay_text(device):
    before = (
        '@T.instruction\ndef int_(new):\n    T.ptx("add.s32 {result}, {new}, 1; // \\" ??/ %")\n    return new + 1\n'
    )
    body = "shared = x[0]\n__class__ = int_(shared)\nv1 = __class__ * 2\nx[0] = v1"
    x = on(device, np.float32([4]))
    run(
        kernel_source(body.replace("x[0]\n", "T.int32(x[0])\n", 1), "x: T.Tensor[T.float32, 1]", "1", before), device, x
    )
    assert to_host(x)[0] == 10


def test_a_file_needs_exactly_one_kernel():
    with pytest.raises(ValueError, match="no function marked"):
        run(HEAD, "cpu")

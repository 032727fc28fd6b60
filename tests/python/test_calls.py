import bitlathe as bl
import bitlathe.lang as T
import numpy as np
import pytest
from kernel_text import kernel_source, run

BASE = 10


def digits(first, *rest, base=BASE):
    return digits(first * base + rest[0], *rest[1:], base=base) if len(rest) else first


BASE = 7  # the default above is still 10


@bl.kernel
def spread(x: T.Tensor[T.int32, 1]):
    with T.grid(1):
        pair = (x[0], x[1])
        x[0] = digits(*pair, 3, *range(4, 6))
        x[1] = digits(1, *(), *pair, base=100)
        x[2] = max(*pair, 0)


def test_stars_spread_and_gather_arguments():
    x = np.int32([1, 2, 0])
    spread(x, device="sim:sm_80")
    assert x.tolist() == [12345, 10102, 2]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (kernel_source("max(*3)"), "expected a tuple, a range or a vector, not 3"),
        (kernel_source("abs(*(1, 2))"), "takes 1 arguments, not 2"),
        (kernel_source("f(rest=1)", before="def f(*rest): pass"), "no further argument 'rest'"),
        (kernel_source("pass", "*x"), "none can have a star"),
    ],
    ids=range(4),
)
def test_a_misplaced_star_is_named(source, words):
    with pytest.raises(bl.errors.CompileError, match=words):
        run(source, "sim:sm_80", np.zeros(4, np.int32))

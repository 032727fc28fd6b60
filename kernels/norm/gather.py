"""Picks out the rows that go on past a model's last attention."""

import bitlathe as bl
import bitlathe.lang as T

WIDTH = 1024


@bl.kernel
def gather_rows(source: T.Dense[T.any, 2], rows: T.Dense[T.int32, 1], target: T.Dense[T.any, 2]):
    with T.grid(T.cdiv(target.shape[1], WIDTH), len(target), threads=128) as (block, line):
        T.copy(T.read(source[rows[line], block * WIDTH], (WIDTH,)), target[line, block * WIDTH])

"""The upper level of the language: `T.copy`, `T.gemm` and the rest, for two-dimensional tiles in shared memory.

All of a block's threads call each function together. They share its elements, and leave with a barrier.
"""

import bitlathe.lang as T


def _own_elements(rows, columns):
    return range(T.thread_index(), rows * columns, T.block_size())


def _inside(tensor, row, column):
    return 0 <= row < tensor.shape[0] and 0 <= column < tensor.shape[1]


def _window(given):
    return (given, (0, 0)) if T.is_tensor(given) else (given.tensor, given.index)


def zeros(shape, dtype):
    tile = T.shared(shape, dtype)
    rows, columns = shape
    for i in _own_elements(rows, columns):
        tile[i // columns, i % columns] = 0
    T.barrier()
    return tile


def copy(source: T.place, target: T.place):
    """Copies a whole tile to or from the window that starts at an element. Past a tensor's edge lie zeros."""
    assert T.is_tensor(source) or T.is_tensor(target), "one side of a copy must be a whole tile"
    if T.is_tensor(source) and T.is_tensor(target):
        assert source.shape == target.shape, "the tiles differ in shape"
    rows, columns = target.shape if T.is_tensor(target) else source.shape
    source, (source_row, source_column) = _window(source)
    target, (target_row, target_column) = _window(target)
    for i in _own_elements(rows, columns):
        row, column = i // columns, i % columns
        if _inside(target, target_row + row, target_column + column):
            present = _inside(source, source_row + row, source_column + column)
            value = source[source_row + row, source_column + column] if present else source.dtype(0)
            target[target_row + row, target_column + column] = value
    T.barrier()


def cast(tile, dtype):
    converted = T.shared(tile.shape, dtype)
    copy(tile, converted)
    return converted


def gemm(a, b, sums, transpose_b=False):
    """sums += a @ b, or a @ b.T."""
    rows, columns = sums.shape
    depth = a.shape[1]
    assert a.shape[0] == rows and b.shape == ((columns, depth) if transpose_b else (depth, columns)), "shapes differ"
    for i in _own_elements(rows, columns):
        row, column = i // columns, i % columns
        total = sums[row, column]
        for k in range(depth):
            total += sums.dtype(a[row, k]) * sums.dtype(b[column, k] if transpose_b else b[k, column])
        sums[row, column] = total
    T.barrier()


def pipelined(count, stages=1):
    """range(count). `stages` is how many steps may be in flight; today they run one after another."""
    assert stages >= 1
    return range(count)

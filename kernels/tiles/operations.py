"""T.copy, T.gemm and the other operations on whole tiles. They check what they are given, and emit the tile IR."""

import bitlathe.lang as T
from bitlathe.kernels.tiles.primitives import emit_copy, emit_gemm, is_constant, is_format, is_number, kind_of, typed


def _is_tile(given):
    return T.is_tensor(given) and kind_of(given) in ("fragment", "shared", "view")


def _need_tile(given):
    assert kind_of(given) != "global", ("take a tile of", _parts(given)[0], "first, with T.read or T.copy")
    assert _is_tile(given), ("expected a tile, not", given)


def _shape(given):
    return (given,) if is_number(given) else tuple(given)


def _parts(given):
    """A tensor, and the element at which a window on it starts."""
    return (given, [0 for _ in given.shape]) if T.is_tensor(given) else (given.tensor, given.index)


def _is_inside(tensor, start, index):
    return sum([not 0 <= at < extent for at, extent in zip(_moved(start, index), tensor.shape)], 0) == 0


def _moved(start, index):
    """The tile's axes meet the tensor's last ones."""
    return [at + (index[axis - len(start)] if len(start) - axis <= len(index) else 0) for axis, at in enumerate(start)]


def _need_window(given, shape):
    assert kind_of(given) is not None, ("expected a tile, or an element of a tensor, not", given)
    tensor, start = _parts(given)
    assert not _is_tile(given) or given.shape == shape, ("the tiles' shapes differ:", tensor.shape, "and", shape)
    for extent in shape[: max(len(shape) - len(start), 0)]:
        assert extent == 1, ("a tile of shape", shape, "has more axes than", tensor, "has; only leading 1s may be more")


def _value_type(dtype):
    return dtype if not is_format(dtype) else T.float32 if dtype.is_float else T.int32


def _in_registers(tile):
    _need_tile(tile)
    return cast(tile, _value_type(tile.dtype))


def _bytes_of(given):
    """Where the codes are, of a packed tile or a window."""
    if T.is_tensor(given):
        return given.bytes, [0 for _ in given.shape]
    bits = given.index[-1] * given.dtype.bits
    assert bits % 8 == 0, "a window on packed codes must start at a whole byte"
    return given.tensor.bytes, given.index[:-1] + [bits // 8]


def _copy_codes(source, target):
    (codes, start), (place, first) = _bytes_of(source), _bytes_of(target)
    if not _is_tile(source):
        copy(codes[start], place)
    elif not _is_tile(target):
        copy(codes, place[first])
    else:
        copy(codes, place)


def copy(source: T.place, target: T.place, fill=0):
    """Copies a tile, or the window of its shape that starts at an element. Past a tensor's edge, `fill` is read."""
    for side in (source, target):
        assert kind_of(side) is not None, ("expected a tile, or an element of a tensor, not", side)
    assert _is_tile(source) or _is_tile(target), "one side of a copy must be a whole tile"
    is_shifted = _parts(source)[0] is _parts(target)[0] and not (_is_tile(source) and _is_tile(target))
    assert not is_shifted, "a tile cannot be copied onto a part of itself; go through another"
    shape, kinds = (target if _is_tile(target) else source).shape, (kind_of(source), kind_of(target))
    _need_window(source, shape)
    _need_window(target, shape)
    if is_format(target.dtype) or is_format(source.dtype) and not _is_tile(source):
        assert is_constant(fill) and fill == 0, "past the edge of packed codes lies the code 0, and no other fill"
        if source.dtype == target.dtype:
            _copy_codes(source, target)
        elif _is_tile(source):
            _copy_codes(cast(source, target.dtype), target)
        else:
            copy(read(source, shape), target)
    elif "view" not in kinds and kinds != ("fragment", "fragment") and not is_format(source.dtype):
        emit_copy(source, target, fill)
    else:
        (tensor, start), (place, first) = _parts(source), _parts(target)
        for index in T.parallel(shape):
            is_there = _is_tile(source) or _is_inside(tensor, start, index)
            value = place.dtype(tensor[_moved(start, index)]) if is_there else place.dtype(fill)
            if _is_tile(target) or _is_inside(place, first, index):
                place[_moved(first, index)] = value


def read(source: T.place, shape, dtype=None, fill=0):
    """A new tile with the window that starts at `source`. It is in registers, unless its elements are packed."""
    assert kind_of(source) is not None, ("expected an element of a tensor, not", source)
    dtype = source.dtype if dtype is None else dtype
    tile = (T.shared if is_format(dtype) else T.fragment)(shape, dtype)
    if is_format(dtype) and dtype != source.dtype:
        copy(read(source, shape), tile, fill)
    else:
        copy(source, tile, fill)
    return tile


def cast(tile, dtype):
    if is_number(tile):
        return dtype(tile)
    _need_tile(tile)
    if is_format(dtype) and dtype != tile.dtype:
        from bitlathe.kernels.tiles.formats import packed

        return packed(tile, dtype)
    return read(tile, tile.shape, dtype)


def full(shape, value, dtype, layout=None):
    tile = T.fragment(shape, dtype, layout)
    for index in T.parallel(tile.shape):
        tile[index] = value
    return tile


def zeros(shape, dtype, layout=None):
    return full(shape, 0, dtype, layout)


def indices(shape):
    """For each axis, a tile that counts along it and has one element along the others."""
    shape = _shape(shape)
    tiles = [T.fragment([n if i == axis else 1 for i, n in enumerate(shape)], T.int32) for axis in range(len(shape))]
    for axis, tile in enumerate(tiles):
        for index in T.parallel(tile.shape):
            tile[index] = index[axis]
    return tiles


def _choose(condition, if_true, if_false):
    return if_true if condition else if_false


def where(condition, if_true, if_false):
    return T.map(_choose, condition, if_true, if_false)


def broadcast(tile, shape):
    result = where(True, tile, zeros(shape, _value_type(typed(tile).dtype if is_number(tile) else tile.dtype)))
    assert result.shape == _shape(shape), ("a tile of shape", tile.shape, "cannot stretch to", shape)
    return result


def transpose(tile):
    _need_tile(tile)
    assert len(tile.shape) == 2, ("only a tile of two axes can be transposed, not one of shape", tile.shape)
    result = T.fragment((tile.shape[1], tile.shape[0]), _value_type(tile.dtype))
    for i, j in T.parallel(result.shape):
        result[i, j] = tile[j, i]
    return result


def _need_indices(tensor, index):
    assert T.is_tensor(tensor), ("expected a tensor or a tile, not", tensor)
    assert len(index) == len(tensor.shape), (tensor, "has", len(tensor.shape), "axes, not", len(index))


def _position(number):
    number = typed(number)
    return number if number.dtype == T.int32 or number.dtype.is_float else T.int64(number)


def gather(source, *index, fill=0):
    """source[index], with tiles among the indices. Outside the source, `fill` is read."""
    _need_indices(source, index)

    def one(*at):
        at = [_position(number) for number in at]
        return source[at] if _is_inside(source, at, ()) else _value_type(source.dtype)(fill)

    return T.map(one, *index)


def scatter(target, values, *index, combine=None):
    """target[index] = values, where that is inside the target. `combine` is such as T.atomic_add."""
    _need_indices(target, index)

    def one(value, *at):
        at = [_position(number) for number in at]
        if _is_inside(target, at, ()):
            if combine is None:
                target[at] = value
            else:
                combine(target[at], value)

    T.map(one, values, *index)


def dequantize(codes, scales, zeros=None, dtype=T.float16):
    """(codes - zeros) * scales, where each of those has one element for each equal part of each axis."""
    _need_tile(codes)
    for table in (scales,) if zeros is None else (scales, zeros):
        _need_tile(table)
        fits = len(table.shape) == len(codes.shape) and not sum([a % b for a, b in zip(codes.shape, table.shape)])
        assert fits, ("a tile of shape", codes.shape, "has no groups for a table of shape", table.shape)

    def of_group(table, index):
        return T.float32(table[[i // (whole // parts) for i, whole, parts in zip(index, codes.shape, table.shape)]])

    result = T.fragment(codes.shape, dtype)
    for index in T.parallel(codes.shape):
        level = T.float32(codes[index])
        result[index] = (level if zeros is None else level - of_group(zeros, index)) * of_group(scales, index)
    return result


def _in_shared(tile):
    if kind_of(tile) == "shared":
        return tile
    held = T.shared(tile.shape, tile.dtype)
    copy(tile, held)
    return held


def gemm(a, b, sums, transpose_b=False, warps_m=0):
    """sums += a @ b, or a @ b.T."""
    for tile in (a, b, sums):
        _need_tile(tile)
        assert len(tile.shape) == 2, ("T.gemm takes tiles of two axes, not one of shape", tile.shape)
    assert kind_of(sums) == "fragment", "the sums must be in registers, as from T.zeros"
    assert is_constant(transpose_b) and is_constant(warps_m), "transpose_b and warps_m must be known while compiling"
    (m, n), k = sums.shape, a.shape[1]
    fits = a.shape == (m, k) and b.shape == ((n, k) if transpose_b else (k, n))
    assert fits, (a.shape, "times", b.shape, "transposed does not give" if transpose_b else "does not give", (m, n))
    assert a.dtype == b.dtype and not is_format(a.dtype), ("cannot multiply", a.dtype, "by", b.dtype, "; use T.cast")
    assert sums.dtype.size >= 4 and sums.dtype.is_float >= a.dtype.is_float, (sums.dtype, "cannot hold these sums")
    if T.target.is_gpu:
        emit_gemm(a if kind_of(a) == "fragment" else _in_shared(a), _in_shared(b), sums, transpose_b, warps_m)
    else:
        a, b = [t if kind_of(t) == "fragment" and t.dtype == sums.dtype else cast(t, sums.dtype) for t in (a, b)]
        emit_gemm(
            cast(a, a.dtype) if a is sums else a,
            transpose(b) if transpose_b else cast(b, b.dtype) if b is sums else b,
            sums,
            False,
            0,
        )


def _update(target, tile, atomic):
    """An atomic operation on each element of the window that starts at `target`."""
    _need_tile(tile)
    _need_window(target, tile.shape)
    tensor, start = _parts(target)
    for index in T.parallel(tile.shape):
        if _is_inside(tensor, start, index):
            atomic(tensor[_moved(start, index)], tile[index])


def _print_part(tile, index):
    if len(index) == len(tile.shape):
        print(tile[index], end="")
        return
    print("[", end="")
    for i in range(tile.shape[len(index)]):
        if i > 0:
            print(", " if len(index) + 1 == len(tile.shape) else ",\n ", end="")
        _print_part(tile, index + [i])
    print("]", end="")


def _print(tile):
    _need_tile(tile)
    held = _in_shared(tile)
    for _ in T.parallel(1):
        _print_part(held, [])

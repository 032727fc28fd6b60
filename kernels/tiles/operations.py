"""T.copy and the other basic operations on whole tiles. They check what they are given, and emit the tile IR."""

import bitlathe.lang as T
from bitlathe.kernels.tiles.primitives import (
    dense_shape,
    emit_copy,
    emit_decode,
    is_constant,
    is_format,
    is_instance,
    is_number,
    kind_of,
    stride_of,
    typed,
)
from bitlathe.kernels.tiles.storage import product, row_major
from bitlathe.kernels.tiles.windows import Sliced, WeightWindow

_USE_A_COLON = "Mark the axis that you mean with a colon, as in x[i, j:] or x[i:, j]"


def _is_tile(given):
    return T.is_tensor(given) and kind_of(given) in ("fragment", "shared", "view")


def _need_tile(given):
    assert kind_of(given) != "global", ("take a tile of", _parts(given)[0], "first, with T.read or T.copy")
    assert _is_tile(given), ("expected a tile, not", given)


def _need_dense(tile):
    """For what would count the elements that a tile from T.indices leaves out."""
    assert dense_shape(tile) == tile.shape, (
        "this tile comes from T.indices, and has the shape",
        tile.shape,
        "where NumPy's has",
        dense_shape(tile),
        "; give T.broadcast the one that you mean",
    )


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


def _need_window(given, shape, is_written=True):
    assert kind_of(given) is not None, ("expected a tile, or an element of a tensor, not", given)
    tensor, start = _parts(given)
    assert not _is_tile(given) or given.shape == shape, ("the tiles' shapes differ:", tensor.shape, "and", shape)
    for extent in shape[: max(len(shape) - len(start), 0)]:
        assert extent == 1, ("a tile of shape", shape, "has more axes than", tensor, "has.", _USE_A_COLON)
    if kind_of(given) == "global" and min(len(shape), len(start)) > 1 and shape[-1] == 1 < shape[-2]:
        _check_column(tensor, start, shape, is_written)


def _check_column(tensor, start, shape, is_written):
    """A column [n, 1] goes down the last axis but one.

    That is a slip if the last index moves in steps of n and the other does not, or if each block would write over its
    neighbour's elements.
    """
    down, along, is_sliced = stride_of(start[-2]), stride_of(start[-1]), is_constant(tensor.shape[-1])
    overlaps = is_written and down == 1 and is_constant(start[-1])
    is_slip = not is_sliced and down != shape[-2] and (along == shape[-2] or overlaps)
    assert not is_slip, ("a tile of shape", shape, "would go down the last axis but one.", _USE_A_COLON)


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


def copy(source: T.place, target: T.place, fill=0, mask=None):
    """Copies a tile, or the window of its shape that starts at an element. Past a tensor's edge, `fill` is read."""
    assert not is_instance(target, WeightWindow), "a weight can only be read"
    if is_instance(source, WeightWindow):
        _need_tile(target)
        copy(source.weight.tile_at(source.start, target.shape, target.dtype, fill), target, fill, mask)
        return
    for side in (source, target):
        assert kind_of(side) or is_instance(side, Sliced), ("expected a tile, or an element of a tensor, not", side)
    assert _is_tile(source) or _is_tile(target), "one side of a copy must be a whole tile"
    if is_instance(source, Sliced):
        tensor, start = source.for_tile(target.shape)
        copy(tensor[start], target, fill, mask)
        return
    if is_instance(target, Sliced):
        tensor, start = target.for_tile(source.shape)
        copy(source, tensor[start], fill, mask)
        return
    if not _is_tile(target):
        _need_dense(source)
    is_shifted = _parts(source)[0] is _parts(target)[0] and not (_is_tile(source) and _is_tile(target))
    assert not is_shifted, "a tile cannot be copied onto a part of itself; go through another"
    shape, kinds = (target if _is_tile(target) else source).shape, (kind_of(source), kind_of(target))
    _need_window(source, shape, is_written=False)
    _need_window(target, shape)
    if is_format(target.dtype) or is_format(source.dtype) and not _is_tile(source):
        assert mask is None or not is_format(target.dtype), "a copy into packed codes takes no mask"
        assert is_constant(fill) and fill == 0, "past the edge of packed codes lies the code 0, and no other fill"
        if source.dtype == target.dtype:
            _copy_codes(source, target)
        elif _is_tile(source):
            _copy_codes(cast(source, target.dtype), target)
        else:
            copy(read(source, shape), target, fill, mask)
    elif mask is None and _decodes_in_words(source, target):
        emit_decode(source.dtype, source.bytes, target)
    elif mask is None and "view" not in kinds and kinds != ("fragment", "fragment") and not is_format(source.dtype):
        emit_copy(source, target, fill)
    else:
        _copy_elements(source, target, shape, fill, None if mask is None else broadcast(mask, shape))


def _decodes_in_words(codes, target):
    """Whether tiles/decode.py serves."""
    if not (T.target.has("sm_80") and kind_of(codes) == "shared" and kind_of(target) == "fragment"):
        return False
    is_narrow = is_format(codes.dtype) and codes.dtype.bits == 4 and T.block_size() % 32 == 0
    return is_narrow and target.dtype in (T.float16, T.bfloat16) and len(codes.shape) == 2 and codes.shape[1] % 8 == 0


def _copy_elements(source: T.place, target: T.place, shape, fill, mask):
    (tensor, start), (place, first) = _parts(source), _parts(target)
    for index in T.parallel(shape):
        is_wanted = mask is None or mask[index] != 0
        is_there = is_wanted & (_is_tile(source) or _is_inside(tensor, start, index))
        value = place.dtype(tensor[_moved(start, index)]) if is_there else place.dtype(fill)
        if _is_tile(target) or is_wanted & _is_inside(place, first, index):
            place[_moved(first, index)] = value


def read(source: T.place, shape, dtype=None, fill=0, mask=None):
    """A new tile with the window that starts at `source`. It is in registers, unless its elements are packed."""
    is_window = kind_of(source) or is_instance(source, Sliced) or is_instance(source, WeightWindow)
    assert is_window, ("expected an element of a tensor, not", source)
    dtype = source.dtype if dtype is None else dtype
    tile = (T.shared if is_format(dtype) else T.fragment)(shape, dtype)
    if is_format(dtype) and dtype != source.dtype:
        copy(read(source, shape), tile, fill, mask)
    else:
        copy(source, tile, fill, mask)
    return tile


def cast(tile, dtype):
    if is_number(tile):
        return dtype(tile)
    _need_tile(tile)
    if is_format(dtype) and dtype != tile.dtype:
        from bitlathe.kernels.tiles.formats import packed

        return packed(tile, dtype)
    result = read(tile, tile.shape, dtype)
    dense_shape(result, dense_shape(tile))
    return result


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
        dense_shape(tile, shape)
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
    dense_shape(result, (dense_shape(tile)[1], dense_shape(tile)[0]))
    return result


def reshape(tile, shape):
    """In row-major order. One extent may be -1."""
    _need_tile(tile)
    _need_dense(tile)
    count, given = product(tile.shape), _shape(shape)
    shape = [count // max(-product(given), 1) if extent == -1 else extent for extent in given]
    fits = product(shape) == count and sum([extent == -1 for extent in given]) <= 1
    assert fits, ("a tile of shape", tile.shape, "cannot take the shape", given)
    result = T.fragment(shape, _value_type(tile.dtype))
    old, new = [[axis for axis, extent in enumerate(each) if extent > 1] for each in (tile.shape, shape)]
    keeps_axes = [tile.shape[axis] for axis in old] == [shape[axis] for axis in new]  # and so stays in registers
    for index in T.parallel(shape):
        if keeps_axes:
            at = [sum([index[j] for i, j in zip(old, new) if i == axis]) for axis in range(len(tile.shape))]
        else:
            at = [row_major(shape, index) // product(tile.shape[i + 1 :]) % n for i, n in enumerate(tile.shape)]
        result[index] = tile[at]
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


def _first(*numbers):
    return numbers[0]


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

    if combine is not None and sum([T.is_tensor(each) for each in (values,) + index]):
        _need_dense(T.map(_first, 0, values, *index))
    T.map(one, values, *index)


def _in_shared(tile):
    if kind_of(tile) == "shared":
        return tile
    held = T.shared(tile.shape, tile.dtype)
    copy(tile, held)
    return held


def _update(target: T.place, tile, atomic):
    """An atomic operation on each element of the window that starts at `target`."""
    _need_tile(tile)
    _need_dense(tile)
    if is_instance(target, Sliced):
        tensor, start = target.for_tile(tile.shape)
        _update(tensor[start], tile, atomic)
        return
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

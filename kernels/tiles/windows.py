"""The windows that are more than an element of a tensor."""

import bitlathe.lang as T
from bitlathe.kernels.tiles.primitives import is_format, permuted


class WeightWindow:
    """Such as w[row, column], where w is a T.Weight."""

    def __init__(self, weight, start):
        self.weight, self.start, self.dtype = weight, start, weight.dtype


class Sliced:
    """Such as x[batch, token:, head, :], whose colons mark the axes that a tile extends along."""

    def __init__(self, tensor, start, is_sliced):
        self.tensor, self.start, self.dtype = tensor, start, tensor.dtype
        self.axes = [axis for axis, is_marked in enumerate(is_sliced) if is_marked]

    def for_tile(self, shape):
        """A view whose last axes meet the tile's, and the window's origin in it. An extent of 1 needs no colon."""
        long = [i for i, extent in enumerate(shape) if extent > 1]
        fits = len(self.axes) in (len(shape), len(long)) or not long
        assert fits, ("a tile of shape", shape, "does not suit a window with", len(self.axes), "slices")
        meeting = range(len(shape)) if len(self.axes) == len(shape) else long
        pairs = [(i, axis) for i, axis in zip(meeting, self.axes) if i in long] if long else []
        inner = [([axis for j, axis in pairs if j == i] + [None])[0] for i in range(len(shape))]
        axes = [axis for axis in range(len(self.start)) if axis not in inner] + inner
        start = [0 if axis is None else self.start[axis] for axis in axes]
        if not is_format(self.dtype):
            return permuted(self.tensor, axes), start
        assert axes[-1] == len(self.start) - 1, "a window on packed codes must extend along their last axis"
        return T.unpacked(permuted(self.tensor.bytes, axes), self.dtype), start

"""MFMA, WMMA and DPAS in one form: c[row, token] += rows[row] . tokens[token], 16 columns at a step.

In each of them a lane has one row, and accumulates that row alone. UNIT is the target's, or None.
"""

import bitlathe.lang as T
from bitlathe.kernels.instructions.amd import MFMA_ACCUMULATOR, MFMA_OPERAND, WMMA_ACCUMULATOR, WMMA_OPERAND, mfma, wmma
from bitlathe.kernels.instructions.intel import DPAS_A, DPAS_ACCUMULATOR, DPAS_B, dpas

STEP = 16


def powers_below(limit):
    return [1 << bit for bit in range(8) if 1 << bit < limit]


def digits(layout, axis):
    """Those of a Spread along one output of a layout of (element, lane)."""
    places = [(layout(0, lane), lane) for lane in powers_below(layout.inputs[1])]
    return [(2, sum([lane for at, lane in places if at[axis] == step])) for step in powers_below(layout.outputs[axis])]


def own_place(layout, element):
    return layout(element, T.lane() % layout.inputs[1])


def read_operand(layout, dtype, load, longest=8):
    """load(side, column, count) gives neighbouring columns, up to `longest` of them."""
    count = layout.inputs[0]
    run = max([run for run in powers_below(2 * min(count, longest)) if layout(run - 1, 0) == (0, run - 1)])
    return dtype[count]([load(*own_place(layout, element), run) for element in range(0, count, run)])


class Unit:
    """`multiply` takes the tokens, the rows and the accumulator, each in its layout."""

    def __init__(self, multiply, tokens, rows, accumulator):
        self.multiply, self.tokens, self.rows, self.accumulator = multiply, tokens, rows, accumulator
        (self.m, self.n), self.held = accumulator.outputs, accumulator.inputs[0]


UNITS = [
    ("mfma", Unit(mfma, MFMA_OPERAND, MFMA_OPERAND, MFMA_ACCUMULATOR)),
    ("wmma", Unit(wmma, WMMA_OPERAND, WMMA_OPERAND, WMMA_ACCUMULATOR)),
    ("dpas", Unit(dpas, DPAS_A, DPAS_B, DPAS_ACCUMULATOR)),
]
UNIT = ([unit for feature, unit in UNITS if T.target.has(feature)] + [None])[0]

"""Blocks that work together: swaps, narrow atomics, release and acquire, and clusters."""

import bitlathe as bl
import ml_dtypes
import numpy as np
import pytest
from conftest import need
from test_tile_operations import results


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int16], ids=lambda dtype: dtype.__name__)
def test_atomics_of_16_bits_leave_their_neighbours_alone(device, dtype):
    body = """
        places = T.indices(64)[0]
        T.scatter(x, 1, 0, places % 3, combine=T.atomic_add)
        T.atomic_max(x[1, 1], places - block)
        T.atomic_min(x[2, 2], -block)
    """
    (x,) = results(device, body, np.ones((3, 6), dtype), grid="4, threads=64")
    assert x.astype(int).tolist() == [[89, 85, 85, 1, 1, 1], [1, 1, 1, 2, 3, 4], [1, 1, -3, 1, 1, 1]]


@pytest.mark.parametrize("dtype", [np.int16, np.float32, np.int64], ids=lambda dtype: dtype.__name__)
def test_one_swap_wins_and_exchanges_lose_nothing(device, dtype):
    body = """
        for i in T.parallel(32):
            y[0, block * 32 + i] = T.atomic_cas(x[1], -1, block * 32 + i)
            y[1, block * 32 + i] = T.atomic_exchange(x[0], block * 32 + i)
    """
    x, y = results(device, body, np.full(2, -1, dtype), np.zeros((2, 96), dtype), grid="3, threads=32")
    assert y[0].tolist() == [-1 if i == x[1] else x[1] for i in range(96)]
    assert sorted([*y[1], x[0]]) == list(range(-1, 96))


LAST_ONE_ADDS = """
    T.copy(T.indices(100)[0] * block, x[block])
    T.release()
    if T.atomic_add(y[0], 1) == 5:
        T.acquire()
        T.copy(T.sum(T.read(x, (6, 100)), axis=0), x[0])
"""
IN_TURNS = """
    ticket = T.atomic_add(y[0], 1)
    while T.atomic_add(y[1], 0) != ticket:
        pass
    T.acquire()
    T.copy(T.read(x[0], 100) + T.indices(100)[0] * ticket, x[0])
    T.release()
    T.atomic_add(y[1], 1)
"""


def cooperate(device, body):
    return results(device, body, np.zeros((6, 100), np.int32), np.zeros(2, np.int32), grid="6, threads=128")[0][0]


@pytest.mark.parametrize("body", [LAST_ONE_ADDS, IN_TURNS], ids=["the last one adds", "in turns"])
def test_a_release_and_an_acquire_order_blocks(device, body):
    if device == "opencl":
        with pytest.raises(bl.errors.CompileError, match="orders no memory between blocks"):
            cooperate(device, body)
    else:
        np.testing.assert_array_equal(cooperate(device, body), 15 * np.arange(100))


@pytest.mark.parametrize("body", [LAST_ONE_ADDS, IN_TURNS], ids=["the last one adds", "in turns"])
@pytest.mark.parametrize("left_out", ["T.release()", "T.acquire()"])
def test_the_simulator_misses_neither(body, left_out):
    with pytest.raises(bl.errors.SimulationError, match="race"):
        cooperate("sim:sm_90", body.replace(left_out, "T.barrier()"))


@pytest.mark.parametrize("device", ["sim:sm_90", "cuda"])
def test_every_block_of_a_cluster_gets_the_sum(device):
    x = np.arange(6 * 50, dtype=np.float32).reshape(6, 50)
    body = "T.wait_for_predecessor()\nfor _ in range(2):\n    T.copy(T.cluster_sum(T.read(x[block], 50)), x[block])"
    (y,) = results(need(device), body, x, grid="6, threads=64, cluster=3")
    np.testing.assert_array_equal(y, 3 * x.reshape(2, 3, 50).sum(1).repeat(3, axis=0))


HOPPER = """
from bitlathe.kernels.instructions.hopper import commit_mmas, fence_mmas, pin, wait_for_mmas, wgmma
from bitlathe.kernels.instructions.swizzled import publish_tiles
"""
PRODUCT = """
    tokens, kept = T.shared((8, 64), T.float16, swizzled=True), T.local(1, T.float32[4])
    for i in range(T.thread_index(), 512, 128):
        tokens[i // 64, i % 64] = 1
    publish_tiles()
    T.barrier()
    fence_mmas()
    kept[0] = pin(wgmma(T.float16[8](1), tokens[0, 0], 0, T.float32[4](0)))
    commit_mmas()
    wait_for_mmas(0)
    x[T.thread_index()] = kept[0][1] + 1
"""


@pytest.mark.parametrize(
    ("line", "instead", "message"),
    [
        ("publish_tiles()", "pass", "no proxy fence"),
        ("wait_for_mmas(0)", "wait_for_mmas(1)", "accumulator of a wgmma that has not been waited for"),
    ],
)
def test_the_simulator_sees_what_wgmma_needs(line, instead, message):
    assert (results("sim:sm_90", PRODUCT, np.zeros(128, np.float32), before=HOPPER)[0] == 17).all()
    with pytest.raises(bl.errors.SimulationError, match=message):
        results("sim:sm_90", PRODUCT.replace(line, instead), np.zeros(128, np.float32), before=HOPPER)

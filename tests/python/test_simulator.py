import bitlathe as bl
import numpy as np
import pytest
from kernel_text import kernel_source, run

PRELUDE = """from bitlathe.kernels.instructions.hopper import arrive_expecting, init_barrier, wait_for_phase
from bitlathe.kernels.instructions.hopper import store_async
from bitlathe.kernels.instructions.ptx import commit_copies, copy_async, wait_for_copies"""
TILE = "t = T.thread_index()\ns = T.shared(256, T.int32)\n"
COPY = "copy_async(s[4 * t], x[0], 16)\ncommit_copies()\n"

# Each kernel is wrong without the lines marked `+`, and right with them. The line marked `!` is the one reported.
FAULTS = {
    "read after write": ("s[t] = t\n+T.barrier()\n!x[64 + t] = s[t % 32]", "race: nothing orders"),
    "within a warp": ("s[t] = t\n+T.sync_warp()\n!x[64 + t] = s[t ^ 1]", "another thread's write"),
    "write after read": ("x[t] = s[0]\n+T.barrier()\nif t == 63:\n!    s[0] = 1", "another thread's read"),
    "two writers": ("i = 0\n+i = t\n!x[i] = t", "race"),
    "no wait": (COPY + "+wait_for_copies(0)\n!x[64 + t] = s[4 * t]", "has not been waited for"),
    "too short a wait": (
        COPY + "wait_for_copies(1)\n+wait_for_copies(0)\n!x[64 + t] = s[4 * t]",
        "has not been waited for",
    ),
    "another's copy": (
        COPY + "wait_for_copies(0)\n+T.barrier()\n!x[64 + t] = s[4 * (t ^ 1)]",
        "another thread's write",
    ),
    "past a tensor": ("i = t + 65\n+i -= 1\n!x[i] = 0", "index 128 on axis 0 of x, whose extent is 128 (thread 63"),
    "before a tile": ("i = t - 1\n+i += 1\n!s[i] = 0", "index -1 on axis 0 of s"),
    "a vector's end": ("i = t // 64 + 126\n+i -= 2\n!v = T.load(x[i], T.int32[4])", "index 129"),
    "misaligned": ("i = 1\n+i = 0\n!s[t] = T.load(x[i], T.int32[2])[0]", "misaligned: 8 bytes"),
    "misaligned local": (
        "i = t % 2\n+i *= 2\n!v = T.load(T.local(4, T.int32)[i], T.int32[2])\n!x[t] = v[0]",
        "misaligned",
    ),
    "a warp skips a barrier": ("n = 32\n+n = 64\nif t < n:\n!    T.barrier()", "deadlock"),
    "lanes skip a barrier": ("n = 5\n+n = 64\nif t < n:\n!    T.barrier()", "only 5 reach it"),
    "two barriers": ("n = 32\n+n = 64\nif t < n:\n!    T.barrier()\nelse:\n    T.barrier()", "some wait at another"),
    "lanes skip a shuffle": ("n = 40\n+n = 32\nif t < n:\n!    x[t] = T.shuffle(t, 0)", "deadlock: a shuffle"),
}
MEET = "+T.cluster_arrive()\n+T.cluster_wait()\n"
ALWAYS_MEET = MEET.replace("+", "")
CLUSTER_FAULTS = {
    "a peer has not started": (MEET + "!T.peer(s, 1 - block)[t] = t\n" + ALWAYS_MEET, "may not have started"),
    "a peer has ended": (ALWAYS_MEET + "!T.peer(s, 1 - block)[t] = t\n" + MEET, "may have ended"),
    "a peer does not wait for what is sent": (
        "b = T.shared(1, T.uint64)\nif t == 0:\n    init_barrier(b[0], T.int32(1))\n"
        + "    arrive_expecting(b[0], T.int32(1024))\n"
        + ALWAYS_MEET
        + "!store_async(T.peer(b, 1 - block)[0], T.peer(s, 1 - block)[4 * t], T.int32[4](t))\n"
        + "+wait_for_phase(b[0], T.int32(0))",
        "may have ended",
    ),
    "a relaxed arrival": (
        "s[t] = t\nT.cluster_arrive(relaxed=True)\nT.cluster_wait()\n"
        + MEET
        + "!x[64 * block + t] = T.peer(s, 1 - block)[t]\n"
        + ALWAYS_MEET,
        "nothing orders",
    ),
    "two blocks write": ("i = t\n+i += 64 * block\n!x[i] = t", "of block [1, 0, 0]"),
    "no arrival": ("+T.cluster_arrive()\n!T.cluster_wait()", "deadlock"),
}


@pytest.mark.parametrize("name", FAULTS | CLUSTER_FAULTS)
def test_a_fault_is_reported_and_its_cure_is_not(name):
    body, words = (FAULTS | CLUSTER_FAULTS)[name]
    grid = "1, threads=64" if name in FAULTS else "2, threads=64, cluster=2"
    lines = body.splitlines()

    def launch(kept):
        source = kernel_source(TILE + "\n".join(line.lstrip("+!") for line in kept), grid=grid, before=PRELUDE)
        run(source, "sim:sm_90", np.zeros(128, np.int32))

    launch(lines)
    with pytest.raises(bl.errors.SimulationError) as caught:
        launch(line for line in lines if not line.startswith("+"))
    place, shown = str(caught.value).splitlines()[:2]
    assert words in str(caught.value) and place.startswith("k.py:")
    assert shown.strip() == next(line for line in lines if line.startswith("!")).lstrip("! ")


def test_fresh_memory_is_poisoned():
    x = np.zeros(2, np.float32)
    body = "x[0] = T.shared(1, T.float32)[0]\nx[1] = T.local(1, T.float32)[0]"
    run(kernel_source(body, "x: T.Tensor[T.float32, 1]", "1"), "sim:sm_80", x)
    assert np.isnan(x).all()


def test_a_loop_that_never_ends():
    with pytest.raises(bl.errors.SimulationError, match="has not ended"):
        run(
            kernel_source("while T.thread_index() < 1:\n    pass", grid="1, threads=2"),
            "sim:sm_80",
            np.zeros(1, np.int32),
        )

"""Instruction sets and threads."""

import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import bitlathe as bl
import numpy as np
import pytest
from conftest import COMMAND, ROOT, command, info, python
from reference import Case, assert_product, random_x


@pytest.mark.parametrize("target", [name for name in info()["targets"] if name.startswith("cpu:")])
def test_the_table_of_cases_on_each_instruction_set(target):
    if command("info", BITLATHE_TARGET=target).returncode != 0:
        pytest.skip(f"this processor cannot run {target}")
    files = [ROOT / "tests/python" / name for name in ("test_matmul.py", "test_weights.py", "test_instructions.py")]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", "-k", "not sim and not cuda", *files],
        env=os.environ | {"BITLATHE_TARGET": target, "BITLATHE_TEST_DEVICES": "cpu"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout


def test_the_library_needs_no_compiler():
    source = (
        "import bitlathe as bl, numpy as np; print(bl.matmul(np.ones(16, 'f2'), bl.quantize(np.ones((1, 16)), 'int3')))"
    )
    assert python(source, CXX="false").stdout == "[16.]\n"


@pytest.mark.parametrize(("processor", "target"), [("Nehalem", "cpu:scalar"), ("Haswell", "cpu:avx2")])
def test_an_older_processor_runs_a_lower_level(processor, target):
    if platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"):
        pytest.skip("this needs qemu-x86_64 on an x86 machine")
    emulated = ["qemu-x86_64", "-cpu", processor, COMMAND]
    done = subprocess.run([*emulated, "bench", "--device=cpu", "--shape=16x64"], capture_output=True, text=True)
    assert done.returncode == 0 and target in done.stdout, done.stderr
    forced = subprocess.run(
        [*emulated, "info"], capture_output=True, text=True, env=os.environ | {"BITLATHE_TARGET": "cpu:avx512"}
    )
    assert forced.returncode == 1 and "lacks those instructions" in forced.stderr


def test_the_same_bits_from_many_threads_at_once():
    w, values = Case(n=300, k=512).make("cpu")
    x = random_x((3, 512), "float32")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: bl.matmul(x, w), range(1000)))
    assert len({y.tobytes() for y in results}) == 1
    assert_product(results[0], x, values)


def test_a_forked_child_has_threads_of_its_own():
    source = """
        import bitlathe as bl, numpy as np, os
        w, x = bl.quantize(np.ones((512, 64)), "int4"), np.ones(64, np.float32)
        bl.matmul(x, w)
        if os.fork() == 0:
            print(bl.matmul(x, w).sum(), len(os.listdir("/proc/self/task")), flush=True)
            os._exit(0)
        os.wait()
    """
    assert python(source, BITLATHE_NUM_THREADS="3").stdout == "32768.0 3\n"


@pytest.mark.parametrize("early", ["import bitlathe", ""])
def test_tensors_use_the_threads_of_torch_except_in_a_forked_child(early):
    source = f"""
        import os, signal, torch
        {early}
        def started_by_a_matmul():
            import bitlathe as bl
            w, x = bl.Weight.from_codes(codes, "int4"), torch.ones(2, 32)
            before = len(os.listdir("/proc/self/task"))
            print(bl.matmul(x, w).sum().item(), len(os.listdir("/proc/self/task")) - before, flush=True)
        torch.set_num_threads(3)
        codes = torch.ones(1 << 18).exp().byte()[:512].view(16, 32)  # the team has started
        if os.fork() == 0:
            signal.alarm(20)
            started_by_a_matmul()
            os._exit(0)
        os.wait()
        started_by_a_matmul()
    """
    assert python(source, BITLATHE_NUM_THREADS="3").stdout == "2048.0 2\n2048.0 0\n"


def test_tensors_start_no_thread_when_torch_has_one():
    source = """
        import bitlathe as bl, os, torch
        torch.set_num_threads(1)
        w, x = bl.Weight.from_codes(torch.ones(16, 32, dtype=torch.uint8), "int4"), torch.ones(64, 32)
        before = len(os.listdir("/proc/self/task"))
        print(bl.matmul(x, w).sum().item(), len(os.listdir("/proc/self/task")) - before)
    """
    assert python(source, BITLATHE_NUM_THREADS="3").stdout == "32768.0 0\n"


def test_subnormal_numbers_count_though_the_caller_flushes_them():
    source = """
        import bitlathe as bl, numpy as np, torch
        w, x = bl.Weight.from_codes(np.ones((512, 32), np.uint8), "int4"), np.ones((3, 32), np.uint32).view(np.float32)
        torch.set_flush_denormal(True)
        print(np.unique(bl.matmul(x, w).view(np.uint32)), x[0, 0] * 2 == 0)
    """
    assert python(source).stdout == "[32] True\n"


def test_a_small_stack_is_refused():
    source = """
        import bitlathe as bl, numpy as np, threading
        w = bl.quantize(np.ones((512, 64)), "int4")
        for size in (128, 512):
            threading.stack_size(size << 10)
            thread = threading.Thread(target=lambda: print(bl.matmul(np.ones((300, 64), "f"), w, None, "int8").shape))
            thread.start()
            thread.join()
    """
    done = python(source, BITLATHE_NUM_THREADS="1")
    assert done.stdout == "(300, 512)\n" and "this thread has a stack of 128 KB" in done.stderr


def test_a_fork_or_an_exit_while_another_thread_is_inside():
    source = """
        import bitlathe as bl, numpy as np, os, signal, threading, time
        w, x = bl.quantize(np.ones((512, 64)), "int4"), np.ones(64, np.float32)
        threading.Thread(target=lambda: [bl.matmul(x, w) is None for _ in iter(int, 1)], daemon=True).start()
        for _ in range(10):
            time.sleep(0.002)
            if os.fork() == 0:
                signal.alarm(20)
                os._exit(int(bl.matmul(x, w)[0]))
            assert os.waitstatus_to_exitcode(os.wait()[1]) == 64
    """
    done = python(source)
    assert done.returncode == 0, done.stderr


def test_offsets_past_32_bits():
    w, values = Case(n=16, k=16).make("cpu")
    x, y = np.zeros((2, 3, 2**30 + 8), np.float16)[:, :, :16]  # untouched pages take no memory
    x[:] = random_x((3, 16), "float16")
    assert_product(bl.matmul(x, w, out=y), x, values)


def test_the_same_bits_with_any_number_of_threads():
    source = """
        import bitlathe as bl, hashlib, numpy as np
        a = np.random.default_rng(0).standard_normal((1000, 700), np.float32)
        weights = [bl.quantize(a, name, 32) for name in ("uint4", "mxfp4", "int8", "e4m3")]
        ys = [bl.matmul(a[:m], w, None, way) for w in weights for m in (1, 5, 300) for way in (None, "int8")]
        print(hashlib.sha256(np.concatenate(ys)).hexdigest())
    """
    digests = {python(source, BITLATHE_NUM_THREADS=count).stdout for count in "127"}
    assert [len(digest) for digest in digests] == [65]

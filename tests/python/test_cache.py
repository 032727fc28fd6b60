"""The cache of compiled kernels, shared and in trouble."""

import os
import resource
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from conftest import COMMAND, python
from test_bundles import LINEAR, needs_nvrtc

pytestmark = needs_nvrtc


def start(cache, *more, **environment):
    words = [COMMAND, "compile", LINEAR, "--target=cuda:sm_80", "--emit=binary", *more]
    environment |= {"BITLATHE_CACHE_DIR": cache, "BITLATHE_LOG": "1"}
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment, umask=0)


def build(cache, *more, **environment):
    """The binary, and whether the compiler ran."""
    process = start(cache, *more, **environment)
    binary, report = process.communicate()
    assert process.returncode == 0, report
    return binary, b"NVRTC took" in report


def test_it_is_used_and_mends_itself(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        (binary,) = {binary for binary, _ in pool.map(build, [tmp_path] * 4)}
    (entry,) = tmp_path.iterdir()
    assert build(tmp_path) == (binary, False)
    assert build(tmp_path, "-DBM=32")[1]
    (other,) = set(tmp_path.iterdir()) - {entry}
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-9], whole[:-1] + bytes([whole[-1] ^ 1]), other.read_bytes()):
        entry.write_bytes(damaged)
        assert build(tmp_path) == (binary, True) and entry.read_bytes() == whole


def test_sixteen_processes_of_which_some_are_killed(tmp_path):
    """Four die while they write their entry, by a limit on files' sizes, and four when the first file appears."""
    sizes = [f"-DBM={16 << i % 2}" for i in range(16)]
    processes = [start(tmp_path, size) for size in sizes]
    for process in processes[:4]:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1000, 1000))
    while not os.listdir(tmp_path) and processes[-1].poll() is None:
        time.sleep(0.001)
    for process in processes[4:8]:
        process.send_signal(signal.SIGKILL)
    binaries = [process.communicate()[0] for process in processes]
    for size, process, binary in list(zip(sizes, processes, binaries, strict=True))[8:]:
        assert process.returncode == 0 and build(tmp_path, size) == (binary, False)
    assert len(list(tmp_path.glob("*.kernel"))) == 2


def test_one_that_is_read_only_or_full_costs_one_warning(tmp_path):
    script = f"""
    import resource, runpy, numpy as np
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    arrays = np.ones((8, 32), "f2"), np.ones((8, 32), "i1"), np.ones((8, 8), "f2")
    for size in (16, 32):
        assert runpy.run_path({str(LINEAR)!r})["linear"].compile(*arrays, target="cuda:sm_80", BM=size).registers
    """
    for cache in (tmp_path, "/proc/cache"):
        done = python(script, BITLATHE_CACHE_DIR=str(cache), PYTHONDONTWRITEBYTECODE="1")
        assert done.returncode == 0 and done.stderr.startswith("bitlathe: warning: the cache cannot be written")
        assert len(done.stderr.splitlines()) == 1 and not os.listdir(tmp_path)


def test_it_is_private_whatever_the_umask_and_one_that_is_not_is_skipped(tmp_path):
    binary, _ = build(cache := tmp_path / "cache")
    (entry,) = cache.iterdir()
    assert (cache.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    entry.chmod(0o666)
    assert build(cache) == (binary, True) and build(cache) == (binary, False)
    cache.chmod(0o777)
    report = start(cache).communicate()[1]
    assert b"NVRTC took" in report and b"others may write to it" in report


def test_it_keeps_what_was_used_last_within_its_limit(tmp_path):
    (tmp_path / "notes.kernel").write_bytes(bytes(1 << 20))
    build(tmp_path)
    (first,) = set(tmp_path.iterdir()) - {tmp_path / "notes.kernel"}
    limit = {"BITLATHE_CACHE_LIMIT": str(first.stat().st_size * 5 // 2)}
    for more in (["-DBM=32"], [], ["-DBN=32"]):
        build(tmp_path, *more, **limit)
    assert len(list(tmp_path.iterdir())) == 3 and first.exists() and (tmp_path / "notes.kernel").exists()

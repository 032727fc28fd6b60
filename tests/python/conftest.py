import collections
import functools
import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import bitlathe as bl
import pytest
from hypothesis import HealthCheck, settings

ROOT = Path(__file__).parents[2]
DATA = Path(os.environ.get("BITLATHE_TEST_DATA", ROOT.parent / "shared/data"))
COMMAND = Path(bl._core.__file__).parent / "bin" / "bitlathe"
DEVICES = os.environ.get("BITLATHE_TEST_DEVICES", "cpu sim:sm_80 sim:sm_90 sim:gfx942 cuda opencl").split()
SLOW_DEVICES = ["sim:sm_80", "sim:sm_90", "sim:gfx942", "opencl"]

# PyPI's package of Intel's runtime does not register it. It builds kernels several times as fast as PoCL.
if (INTEL_OPENCL := Path(sys.prefix, "lib/libintelocl.so")).exists():
    os.environ.setdefault("OCL_ICD_VENDORS", str(INTEL_OPENCL))

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """With BITLATHE_TEST_SAMPLE, the slow devices take turns at the cases of each long table. Every plan still runs."""
    if not os.environ.get("BITLATHE_TEST_SAMPLE") or "BITLATHE_TEST_DEVICES" in os.environ:
        return
    tables = collections.defaultdict(list)
    for item in items:
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        for slow in [value for value in values if isinstance(value, str) and value in SLOW_DEVICES][:1]:
            tables[item.function, slow].append(item)
    left_out = {
        item
        for (function, slow), cases in tables.items()
        for number, item in enumerate(cases, SLOW_DEVICES.index(slow))
        if len(cases) >= 6 and number % 3 != 0 and "every_plan" not in function.__name__
    }
    items[:] = [item for item in items if item not in left_out]


def command(*words, **environment):
    return subprocess.run(
        [COMMAND, *map(str, words)], capture_output=True, env=os.environ | environment, text=True, errors="replace"
    )


def python(source, **environment):
    """Runs a script in a process of its own, for what is decided once in each."""
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)], capture_output=True, env=os.environ | environment, text=True
    )


def again(device, tests, **environment):
    """Runs some of the tables of cases on a device, in a process of their own."""
    names = ("matmul", "experts", "examples", "compiled_models", "random_tiles")
    words = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", f"{device} and ({tests})"]
    words += [Path(__file__).with_name(f"test_{name}.py") for name in names]
    environment = os.environ | environment | {"BITLATHE_TEST_DEVICES": device}
    done = subprocess.run(words, capture_output=True, text=True, env=environment)
    assert done.returncode == 0 and "skipped" not in done.stdout.splitlines()[-1], done.stdout


def needs_programs(*names):
    return pytest.mark.skipif(not all(map(shutil.which, names)), reason=f"this needs {', '.join(names)}")


@functools.cache
def info():
    return json.loads(command("info", "--json").stdout)


def need(device):
    if device in ("cuda", "hip", "opencl") and not any(found["name"] == f"{device}:0" for found in info()["devices"]):
        pytest.skip(f"there is no {device} device")
    return device


@pytest.fixture(params=DEVICES)
def device(request):
    return need(request.param)


@pytest.fixture(params=["sim:sm_80", "sim:sm_90", "cuda"])
def gpu(request):
    return need(request.param)


@pytest.fixture
def torch_cuda():
    need("cuda")
    return pytest.importorskip("torch")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One for a run. The folders of pytest-xdist's workers lie side by side in the run's."""
    own = tmp_path_factory.getbasetemp()
    os.environ.setdefault(
        "BITLATHE_CACHE_DIR", str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache")
    )

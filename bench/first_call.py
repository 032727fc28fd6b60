"""The first GPU calls of a process that already has a CUDA context: with an empty cache, and then with a warm one."""

import os
import subprocess
import sys
import tempfile

SCRIPT = """
import time, torch, bitlathe as bl
a, x = torch.randn(4096, 4096, device="cuda"), torch.randn(1, 4096, device="cuda").half()
def timed(call):
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = call()
    torch.cuda.synchronize()
    return result, 1e3 * (time.perf_counter() - start)
w, packing = timed(lambda: bl.quantize(a, "int4"))
_, first = timed(lambda: bl.matmul(x, w))
_, later = timed(lambda: [bl.matmul(x, w) is None for _ in range(1000)])
print(f"quantize {packing:.0f} ms, first matmul {first:.0f} ms, each later eager one {later:.1f} us")
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for state in ("empty", "warm"):
            print(f"{state} cache: ", end="", flush=True)
            environment = os.environ | {"BITLATHE_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
            subprocess.run([sys.executable, "-c", SCRIPT], env=environment, check=True)

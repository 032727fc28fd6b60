"""How a model's compile time and memory grow with its depth: `bitlathe run` with an empty cache, on residual blocks."""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

import onnx

BLOCK = """
    w{i} = ConstantOfShape <value = float[1] {{{weight}}}> (filters)
    c{i} = Conv <pads = [1, 1, 1, 1]> (x{i}, w{i})
    n{i} = InstanceNormalization(c{i}, scale, scale)
    r{i} = Relu(n{i})
    x{next} = Add(r{i}, x{i})
"""


def write(path: Path, depth: int) -> None:
    blocks = "".join(BLOCK.format(i=i, next=i + 1, weight=1e-3 + i / 1e6) for i in range(depth))
    text = f"""<ir_version: 10, opset_import: ["": 21]>
        deep (float[1, 16, 8, 8] x0, float[16] scale) => (float[1, 16, 8, 8] x{depth})
        <int64[4] filters = {{16, 16, 3, 3}}> {{ {blocks} }}"""
    onnx.save(onnx.parser.parse_model(text), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depths", nargs="+", type=int, default=[100, 1000, 10000])
    print("| Operators | s | MB |\n|---|---|---|")
    for depth in parser.parse_args().depths:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, "deep.onnx"), depth)
            start, environment = time.perf_counter(), os.environ | {"BITLATHE_CACHE_DIR": folder}
            child = subprocess.Popen(["bitlathe", "run", path, "--runs", "1"], env=environment, stdout=subprocess.PIPE)
            _, status, usage = os.wait4(child.pid, 0)
            if status != 0:
                raise ChildProcessError(f"bitlathe failed at a depth of {depth}")
            print(f"| {5 * depth} | {time.perf_counter() - start:.1f} | {usage.ru_maxrss / 1024:.0f} |", flush=True)


if __name__ == "__main__":
    main()

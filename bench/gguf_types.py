"""GGUF's types as `bl.load` gives them, on cold weights, after checking each result: microseconds, and times Q4_0's."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import bitlathe as bl
import gguf
import numpy as np
import torch
from cold_calls import copies_for, microseconds
from cpu_limits import command_json
from ggml_graph import backend_for, ggml_microseconds
from numpy.typing import NDArray

# Where a block has its float16 scales. Any bytes will do for the rest.
HALVES = {"Q4_0": [0], "Q4_K": [0, 2], "Q2_K": [80, 82], "Q3_K": [108], "Q5_K": [0, 2], "Q6_K": [208], "IQ4_XS": [0]}
HALVES |= {name: [0] for name in ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")}
HALVES |= {"IQ1_M": [52, 54]}  # whose top nibbles are the upper byte of its scale
CHECKED_ROWS = 64


def write_random_gguf(name: str, folder: Path, n: int, k: int) -> NDArray[np.uint8]:
    """Gives the rows of its one tensor, "w"."""
    kind = gguf.GGMLQuantizationType[name]
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (n * k // columns, size), np.uint8)
    for place in HALVES[name]:
        blocks[:, place : place + 2] = np.array([2e-4], np.float16).view(np.uint8)
    writer = gguf.GGUFWriter(folder / "w.gguf", "llama")
    writer.add_tensor("w.weight", blocks.reshape(n, -1), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return blocks.reshape(n, -1)


def cold_weights(name: str, n: int, k: int, device: str) -> tuple[list[bl.Weight], torch.Tensor, NDArray[np.uint8]]:
    """Copies of a random weight, the values of its first rows, and its blocks."""
    with tempfile.TemporaryDirectory() as folder:
        rows = write_random_gguf(name, Path(folder), n, k)
        copies = [bl.load(folder, device)["w"] for _ in range(copies_for(rows.nbytes))]
    return (
        copies,
        torch.from_numpy(gguf.dequantize(rows[:CHECKED_ROWS], gguf.GGMLQuantizationType[name])).to(device),
        rows,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--activations", choices=["int8"])
    parser.add_argument("--types", nargs="+", default=list(HALVES)[1:], choices=HALVES)
    parser.add_argument("--shapes", nargs="+", default=["4096x4096", "14336x4096", "4096x14336"])
    parser.add_argument("-m", type=int, nargs="+", default=[1])
    parser.add_argument("--ggml", type=Path, metavar="FOLDER", help="has its shared libraries, to be timed as well")
    options = parser.parse_args()
    threads = command_json("info")["devices"][0]["processors"]
    backend = backend_for(options.ggml, options.device, threads) if options.ggml else 0
    names, matmul = ["Q4_0", *options.types], partial(bl.matmul, activations=options.activations)
    print(f"| N x K | M | {' | '.join(names)} |\n|---|---|{'---|' * len(names)}")
    for shape in options.shapes:
        n, k = map(int, shape.split("x"))
        weights = [cold_weights(name, n, k, options.device) for name in names]
        for m in options.m:
            x = torch.randn(m, k, device=options.device, dtype=torch.float16)
            for copies, values, _ in weights:
                expected = x.float() @ values.T
                assert (matmul(x, copies[0])[:, :CHECKED_ROWS] - expected).norm() < 0.02 * expected.norm()
            times = microseconds([[partial(matmul, x, w) for w in copies] for copies, *_ in weights], options.device)
            print(f"| {n} x {k} | {m} | {' | '.join(f'{t:.1f} ({t / times[0]:.2f})' for t in times)} |", flush=True)
            if options.ggml:
                theirs = [
                    ggml_microseconds(options.ggml, backend, gguf.GGMLQuantizationType[name], rows, k, m)
                    for name, (*_, rows) in zip(names, weights, strict=True)
                ]
                cells = [f"{time:.1f} ({time / ours:.2f})" for time, ours in zip(theirs, times, strict=True)]
                print(f"| ggml, and times ours | {m} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

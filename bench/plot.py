"""Draws the speed-up over cuBLAS against M, from what `bench/gpu.py --json` wrote."""

import argparse
import json
from pathlib import Path

import matplotlib  # type: ignore[import-not-found]
from matplotlib.figure import Figure  # type: ignore[import-not-found]

LINES: dict[str, dict[str, object]] = {
    "read": {"label": "only reading the weights", "color": "gray", "linestyle": ":", "marker": ""},
    "bitlathe": {"label": "bitlathe", "color": "#d55e00", "linewidth": 2.5, "zorder": 3},
    "humming": {"label": "Humming", "color": "#0072b2", "marker": "s"},
    "marlin": {"label": "Marlin", "color": "#009e73", "marker": "^"},
    "machete": {"label": "Machete", "color": "#cc79a7", "marker": "v"},
    "gemlite": {"label": "GemLite", "color": "#e69f00", "marker": "D"},
    "gemlite-autotuned": {"label": "GemLite, autotuned", "color": "#e69f00", "marker": "d", "linestyle": "--"},
    "tinygemm": {"label": "tinygemm", "color": "#56b4e9", "marker": "x"},
}
LAST_MEMORY_BOUND_M = 64  # beyond it arithmetic is the limit, and the time to read says nothing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("svg", type=Path)
    options = parser.parse_args()
    report = json.loads(options.json.read_text())
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, style in LINES.items():
        points = sorted((int(m), speedup) for m, speedup in report["speedups"].get(name, {}).items())
        if points := [(m, speedup) for m, speedup in points if name != "read" or m <= LAST_MEMORY_BOUND_M]:
            axes.plot(*zip(*points, strict=True), **{"marker": "o", "markersize": 4, "linewidth": 1.2, **style})
    axes.axhline(1, color="black", linewidth=0.8, label="cuBLAS")
    ms = sorted({cell["m"] for cell in report["results"]})
    shapes = {(cell["n"], cell["k"]) for cell in report["results"]}
    axes.set_xscale("log", base=2)
    axes.set_xticks(ms, labels=[str(m) for m in ms])
    axes.minorticks_off()
    axes.set(xlabel="M, the rows of x", ylabel="Speed-up over cuBLAS", ylim=(0, None))
    case = f"{report['format']} weights, {report['dtype']} x"
    axes.set_title(f"{report['device']}, {case}, geometric mean of {len(shapes)} shapes", fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bitlathe"}):  # small, and the same each time
        figure.savefig(options.svg, metadata={"Date": None})


if __name__ == "__main__":
    main()

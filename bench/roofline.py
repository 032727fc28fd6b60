"""Draws a roofline of the low-bit formats, from what `bench/cpu.py --json` wrote."""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import matplotlib  # type: ignore[import-not-found]
from matplotlib.figure import Figure  # type: ignore[import-not-found]
from matplotlib.ticker import LogLocator  # type: ignore[import-not-found]

COLORS = {"bitlathe": "#d55e00", "ggml": "#0072b2", "onnxruntime": "#009e73", "torch": "#cc79a7"}
MARKERS = {"int8": "s", "int4": "o", "mxfp4": "D", "uint2": "v", "ternary": "^"}


def points_of(cells: list[dict[str, Any]]) -> dict[tuple[str, str, int], tuple[float, float]]:
    """For each contender, format and M: operations for a byte of weights, and GOP/s, as means of the shapes."""
    found: dict[tuple[str, str, int], list[tuple[float, float]]] = {}
    for cell in cells:
        if "microseconds" in cell and cell["format"] in MARKERS:
            operations = 2 * cell["m"] * cell["n"] * cell["k"]
            point = operations / cell["bytes"], operations / cell["microseconds"] / 1e3
            found.setdefault((cell["contender"], cell["format"], cell["m"]), []).append(point)
    return {key: (geometric_mean(x for x, _ in xys), geometric_mean(y for _, y in xys)) for key, xys in found.items()}


def draw_roof(axes: Any, limits: dict[str, Any], left: float, right: float) -> None:
    bandwidth, peak = limits["bytes_per_second"] / 1e9, (limits["operations_per_second"] or 0) / 1e9
    ridge = peak / bandwidth or right
    left, right = min(left, ridge), max(right, ridge)
    label = f"reading {bandwidth:.0f} GB/s" + (f", int8 peak {peak:.0f} GOP/s" if peak else "")
    heights = [bandwidth * min(x, ridge) for x in (left, ridge, right)]
    axes.plot([left, ridge, right], heights, color="black", linewidth=0.8, label=label)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("svg", type=Path)
    options = parser.parse_args()
    report = json.loads(options.json.read_text())
    points = points_of(report["results"])
    if not points:
        parser.error(f"{options.json} has no times of low-bit formats")
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    intensities = [x for x, _ in points.values()]
    draw_roof(axes, report["limits"], min(intensities) / 1.5, max(intensities) * 1.5)
    for (name, weights, _), point in points.items():
        axes.plot(*point, MARKERS[weights], color=COLORS[name], markersize=4, zorder=3 if name == "bitlathe" else 2)
    names, formats, ms = map(dict.fromkeys, zip(*points, strict=True))
    for name in names:
        axes.plot([], [], color=COLORS[name], linewidth=4, label=name)
    for weights in formats:
        axes.plot([], [], MARKERS[weights], color="gray", markersize=4, label=weights)
    axes.set(xscale="log", yscale="log", ylabel="GOP/s")
    axes.set_xlabel(f"Operations for each byte of weights, at M = {', '.join(map(str, ms))}")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.set_title(f"{report['device']} ({report['target']}), {report['threads']} threads", fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, fontsize=8, loc="outside lower center", ncols=5)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bitlathe"}):  # small, and the same each time
        figure.savefig(options.svg, metadata={"Date": None})


if __name__ == "__main__":
    main()

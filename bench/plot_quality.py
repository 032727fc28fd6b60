"""Draws KL divergence against bits, from what `bench/quality.py --json` wrote for each model."""

import argparse
import json
from pathlib import Path

import matplotlib  # type: ignore[import-not-found]
from matplotlib.figure import Figure  # type: ignore[import-not-found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, nargs="+")
    parser.add_argument("svg", type=Path)
    options = parser.parse_args()
    figure = Figure(figsize=(3.8 * len(options.json), 3.6), layout="constrained")
    for axes, file in zip(
        figure.subplots(1, len(options.json), squeeze=False, sharey=True)[0], options.json, strict=True
    ):
        report = json.loads(file.read_text())
        rows = sorted((row for row in report["rows"] if not row["with_embedding"]), key=lambda row: row["bits"])
        bits = [row["bits"] for row in rows]
        axes.semilogy(bits, [row["bitlathe"] for row in rows], "o-", color="#d55e00", markersize=4, label="bitlathe")
        axes.semilogy(bits, [row["ggml"] for row in rows], "s", color="#0072b2", markersize=4, label="ggml")
        for row in rows:
            shift = (5, 2 if row["recipe"].startswith("IQ") else -5)
            axes.annotate(row["recipe"], (row["bits"], row["ggml"]), shift, textcoords="offset points", fontsize=7)
        axes.set(xlabel="Bits for each weight of the layers", xlim=(2.3, 6.1))
        axes.set_title(Path(report["model"]).name, fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("KL divergence from the float model")
    figure.axes[0].legend(frameon=False, fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bitlathe"}):  # small, and the same each time
        figure.savefig(options.svg, metadata={"Date": None})


if __name__ == "__main__":
    main()

"""The Markdown tables of `bench/cpu.py`."""

import statistics
from collections import Counter
from collections.abc import Iterable
from typing import Any

from cpu_case import DENSE, GROUP_SIZES
from cpu_contenders import OURS

LARGE_M = 512  # from here on, arithmetic is the limit
BUSY_SHARE = 0.75

Cell = dict[str, Any]  # contender, format, n, k and m; then microseconds and bytes, or else why it is missing
Row = dict[str, Cell]  # the contenders that ran on one format, shape and M
Limits = dict[str, float | None]


def rows_of(cells: Iterable[Cell]) -> dict[tuple[str, int, int, int], Row]:
    rows: dict[tuple[str, int, int, int], Row] = {}
    for cell in cells:
        row = rows.setdefault((cell["format"], cell["n"], cell["k"], cell["m"]), {})
        if "microseconds" in cell:
            row[cell["contender"]] = cell
    return rows


def speedup(row: Row) -> float | None:
    """Ours over ggml's speed, or for float32 over the faster BLAS's."""
    rivals = [cell for name, cell in row.items() if name == "ggml" or (name != OURS and cell["format"] == DENSE)]
    if OURS not in row or not rivals:
        return None
    return float(min(cell["microseconds"] for cell in rivals) / row[OURS]["microseconds"])


def share(row: Row, limits: Limits) -> float | None:
    """Ours of the read bandwidth at M = 1, and of the int8 peak at large M."""
    cell = row.get(OURS)
    if cell is None or cell["format"] == DENSE or 1 < cell["m"] < LARGE_M:
        return None
    work = cell["bytes"] if cell["m"] == 1 else 2 * cell["m"] * cell["n"] * cell["k"]
    limit = limits["bytes_per_second" if cell["m"] == 1 else "operations_per_second"]
    return work / cell["microseconds"] * 1e6 / limit if limit else None


def mean(values: list[float | None]) -> float | None:
    """Geometric, and only if no value is missing."""
    known = [value for value in values if value is not None]
    return statistics.geometric_mean(known) if known and len(known) == len(values) else None


def print_row(*texts: object) -> None:
    print("| " + " | ".join(map(str, texts)) + " |", flush=True)


def print_head(title: str, *names: str) -> None:
    print(f"\n{title}\n")
    print_row(*names)
    print_row(*["---"] * len(names))


def label(name: str) -> str:
    return f"{name}/{GROUP_SIZES[name]}" if name in GROUP_SIZES else name


def number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def print_times_head(names: list[str]) -> None:
    title = (
        "Microseconds. The speed-up is over ggml, or for float32 over the faster BLAS.\n"
        f"The share is ours of the read bandwidth at M = 1, and of the int8 peak from M = {LARGE_M} on."
    )
    print_head(title, "Format", "N x K", "M", *names, "Speed-up", "Share")


def print_times(cells: list[Cell], names: list[str], limits: Limits) -> None:
    for (weights, n, k, m), row in rows_of(cells).items():
        times = [number(row.get(name, {}).get("microseconds"), ".0f") for name in names]
        print_row(
            label(weights), f"{n} x {k}", m, *times, number(speedup(row), ".2f"), number(share(row, limits), ".0%")
        )


def print_means(cells: list[Cell], ms: list[int], limits: Limits) -> None:
    rows = rows_of(cells)
    formats = list(dict.fromkeys(key[0] for key in rows))
    groups = {label(name): [name] for name in formats} | {"all but float32": [f for f in formats if f != DENSE]}
    print_head("Speed-up (and share), geometric mean of the shapes", "Format", *(f"M = {m}" for m in ms))
    for title, members in groups.items():
        texts = []
        for m in ms:
            chosen = [row for key, row in rows.items() if key[0] in members and key[3] == m]
            of_limit = mean([share(row, limits) for row in chosen])
            texts.append(
                number(mean([speedup(row) for row in chosen]), ".2f") + (f" ({of_limit:.0%})" if of_limit else "")
            )
        print_row(title, *texts)


def notes_on(cells: list[Cell], threads: int) -> list[str]:
    """Who is missing, and who ran short of cores: threads that spin at a barrier are very slow if they share one."""
    notes = [f"{cell['contender']}: {cell['missing']}" for cell in cells if "missing" in cell]
    starved = Counter(cell["contender"] for cell in cells if cell.get("cores", threads) < BUSY_SHARE * threads)
    notes += [
        f"{name}: kept under {BUSY_SHARE:.0%} of the cores at work in {count} of its cells; is the machine busy?"
        for name, count in starved.items()
    ]
    return list(dict.fromkeys(notes))

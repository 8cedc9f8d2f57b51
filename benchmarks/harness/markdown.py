"""Tables and the numbers in them."""

import math
from collections.abc import Iterable, Sequence

ABSENT = "-"


def number(value: float | None) -> str:
    """Three significant digits, without an exponent."""
    if value is None or not math.isfinite(value):
        return ABSENT
    return f"{float(f'{value:.3g}'):,.6f}".rstrip("0").rstrip(".")


def speedup(ratio: float | None) -> str:
    """How many times better pmc_smc is. A loss is spelled out."""
    if ratio is None or not math.isfinite(ratio):
        return ABSENT
    return f"{number(ratio)}x" if ratio >= 1 else f"**{number(ratio)}x, a loss**"


def table(header: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> str:
    body = [[cell if isinstance(cell, str) else number(cell) for cell in row] for row in rows]
    if not body:
        return "Not measured."
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def paragraphs(*blocks: str) -> str:
    return "\n\n".join(block.strip() for block in blocks if block)

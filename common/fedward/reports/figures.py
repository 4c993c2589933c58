"""Numbers as a reader sees them, in a report and at the end of a command."""

import math
from typing import Any


def figure(value: object, digits: int = 3) -> str:
    return f"{value:.{digits}f}" if isinstance(value, int | float) else "not defined"


def interval(ends: list[float], digits: int = 3) -> str:
    """Rounded outward, so that a narrow interval is not shown as a point."""
    low, high = (round(end * 10**digits, 9) for end in ends)
    return f"{figure(math.floor(low) / 10**digits, digits)} to {figure(math.ceil(high) / 10**digits, digits)}"


def headline(summary: dict[str, Any]) -> str:
    """Where several sites tested, the figure compares patients of one site, and the pooled AUROC follows it."""
    test = summary["test"]
    key, name = ("c_index", "C-index") if "c_index" in test else ("auroc", "AUROC")
    line = f"Test {name} within sites" if f"pooled_{key}" in test else f"Test {name}"
    line += f": {test.get('note', 'not defined')}" if test[key] is None else f" {_estimate(test, key)}"
    if test.get(f"pooled_{key}") is not None:
        line += f"; pooled {figure(test[f'pooled_{key}']) if test['exact'] else _estimate(test, f'pooled_{key}')}"
    kind = "exact" if test["exact"] else "a noised estimate"
    return f"{line} ({kind}, synthetic data)." if summary.get("synthetic") else f"{line} ({kind})."


def _estimate(test: dict[str, Any], key: str) -> str:
    ends = test.get(f"{key}_interval")
    return f"{figure(test[key])}, 95% interval {interval(ends)}" if ends else figure(test[key])

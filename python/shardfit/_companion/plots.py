"""The service that draws a run's curves. src/report/plots.cc is its client."""

import io
import math

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_LINE, _FAINT, _ALARM, _GRID = "#2f68e2", "#b8ccf6", "#d6303a", "#e7eaf0"
_MOST_DOTS = 30


def _smoothed(values: list[float]) -> list[float]:
    """An exponential average, which keeps LLaMA-Factory's share of the old value and is not biased to the first."""
    keep = 1.8 * (1 / (1 + math.exp(-0.05 * len(values))) - 0.5)
    total = weight = 0.0
    means = []
    for value in values:
        if math.isfinite(value):
            total, weight = keep * total + value, keep * weight + 1
        means.append(total / weight if math.isfinite(value) else math.nan)
    return means


def draw(title: str, points: list[list[float]], last_step: float, smooth: bool) -> list[int]:
    """The bytes of a PNG. A point is [step, mean, low, high, gaps], and `gaps` counts values that were not finite."""
    figure = Figure(figsize=(8, 5), dpi=150)
    axes = figure.add_axes((0.11, 0.12, 0.85, 0.76), xlabel="step", xlim=(0, max(last_step, 1) * 1.02))
    axes.set_title(title, loc="left", pad=20, parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(axis="y", color=_GRID)
    axes.spines[["top", "right"]].set_visible(False)

    steps = [point[0] for point in points]
    means = [math.nan if gaps else mean for _, mean, _, _, gaps in points]  # The line breaks at a NaN.
    if ranges := [(step, low, high) for step, _, low, high, _ in points if low != high]:
        axes.vlines(*zip(*ranges, strict=True), color=_FAINT)
    if smooth:
        axes.plot(steps, means, color=_FAINT, label="original")
    dots = {"marker": "o", "markersize": 4 if len(points) <= _MOST_DOTS else 1.5}
    axes.plot(steps, _smoothed(means) if smooth else means, color=_LINE, label="smoothed" if smooth else None, **dots)
    if gaps := [point for point in points if point[4]]:
        label = f"skipped or not finite: {sum(point[4] for point in gaps):,}"
        above = {"transform": axes.get_xaxis_transform(), "clip_on": False}
        axes.plot([point[0] for point in gaps], [1.02] * len(gaps), "x", color=_ALARM, label=label, **above)
    if smooth or gaps:
        figure.legend(loc="upper right", ncols=3, frameon=False)

    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return list(picture.getvalue())

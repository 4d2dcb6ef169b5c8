"""Curves as coordinates, ready for an SVG."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched
from statistics import fmean, stdev
from typing import NamedTuple

from rlrollout.types import Json

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 460, 210, 50, 14, 10, 24

_MOST_POINTS = 300
_Z = 1.96


class Point(NamedTuple):
    step: float
    value: float
    low: float
    high: float


class Curve(NamedTuple):
    label: str
    colour: int
    points: list[Point]


def averaged(steps: Sequence[Json], values_of: Callable[[Json], Sequence[float | None]], band: bool) -> list[Point]:
    """Neighbouring steps share a point in a long run. The band is the 95% interval of the mean of its values."""
    points = []
    for some in batched(steps, math.ceil(len(steps) / _MOST_POINTS) or 1):
        if values := [value for step in some for value in values_of(step) if value is not None and abs(value) < 1e150]:
            centre = fmean(values)
            margin = _Z * stdev(values) / math.sqrt(len(values)) if band and values[1:] else 0.0
            points.append(Point(some[-1]["step"], centre, centre - margin, centre + margin))
    return points


def ticks(low: float, high: float, least_gap: float = 0.0) -> list[float]:
    """Round numbers that enclose the range."""
    rough = max((high - low) / 5, least_gap, abs(high) * 1e-4) or 0.25
    power = 10 ** math.floor(math.log10(rough))
    gap = power * next(factor for factor in (1, 2, 5, 10) if factor * power >= rough)
    first = math.floor(low / gap + 1e-9)
    return [number * gap for number in range(first, max(first + 1, math.ceil(high / gap - 1e-9)) + 1)]


@dataclass
class Chart:
    title: str
    curves: list[Curve]
    style: str = ".4g"  # of a value
    whole: bool = False  # its values are counts

    def __post_init__(self) -> None:
        self.curves = [curve for curve in self.curves if curve.points]
        points = [point for curve in self.curves for point in curve.points] or [Point(0, 0, 0, 0)]
        self.steps = ticks(0, max(point.step for point in points), 1)
        self.values = ticks(min(0, *(point.low for point in points)), max(p.high for p in points), self.whole)

    def x(self, step: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * step / self.steps[-1], 1)

    def y(self, value: float) -> float:
        share = (value - self.values[0]) / (self.values[-1] - self.values[0])
        return round(HEIGHT - BOTTOM - (HEIGHT - BOTTOM - TOP) * share, 1)

    def line(self, curve: Curve) -> str:
        return " ".join(f"{self.x(point.step)},{self.y(point.value)}" for point in curve.points)

    def band(self, curve: Curve) -> str:
        outline = [(p.step, p.high) for p in curve.points] + [(p.step, p.low) for p in reversed(curve.points)]
        return " ".join(f"{self.x(step)},{self.y(value)}" for step, value in outline)

    def label(self, value: float) -> str:
        return format(value, self.style)

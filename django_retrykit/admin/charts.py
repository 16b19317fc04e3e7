"""The shapes of the console's drawings. The templates turn them into SVG."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from celery_retrykit.policy.durations import in_words


class Bar(NamedTuple):
    x: int
    #: In percent of the drawing's height.
    y: float
    height: float
    value: int


def bars(values: Sequence[int], top: int) -> list[Bar]:
    """One for each value above zero, tall enough to be seen."""
    heights = ((x, max(round(100 * value / top, 1), 2), value) for x, value in enumerate(values) if value)
    return [Bar(x, round(100 - height, 1), height, value) for x, height, value in heights]


class Series(NamedTuple):
    #: Gives it its colour.
    tone: str
    total: int
    label: str
    bars: list[Bar]


def series(tone: str, one: str, many: str, values: Sequence[int], top: int) -> Series:
    return Series(tone, sum(values), one if sum(values) == 1 else many, bars(values, top))


def round_top(values: Sequence[int]) -> int:
    """The lowest round number that is not below any value."""
    highest = max([2, *values])
    unit = 10 ** (len(str(highest)) - 1)
    return int(next(unit * step for step in (1, 2, 4, 6, 8, 10) if unit * step >= highest))


_TICKS = (1, 10, 60, 600, 3600, 6 * 3600, 86400, 7 * 86400)


def _place(seconds: float, end: float) -> float:
    return round(2 + 94 * math.log1p(seconds) / math.log1p(end), 2)


def time_axis(end: float) -> list[tuple[float, str]]:
    """Ticks, in percent, on a logarithmic axis from the first attempt to `end` seconds after it."""
    return [(_place(tick, end), "1 min" if tick == 60 else in_words(tick)) for tick in _TICKS if tick <= end]


def attempts_on_axis(waits: Sequence[float], end: float) -> list[tuple[float, str]]:
    times = enumerate(accumulate(waits, initial=0.0), 1)
    return [(_place(at, end), f"Attempt {number}, after {in_words(at)}") for number, at in times]

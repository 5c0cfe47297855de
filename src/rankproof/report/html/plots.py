"""`perf`'s bandwidth and time against size, with the library's switches, the baseline and what failed."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median_low
from xml.etree.ElementTree import Element

from rankproof.model.perf import PerfReport, PerfSeries, RowKey, Timing, timings_by_key
from rankproof.report.markup import tag
from rankproof.units import exact_size, rough_size, spell_time

_WIDTH, _HEIGHT = 520, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 496, 24, 262
_MOST_TICKS = 7
_OPEN_SERIES = 2
# Pins that are closer than this would cover each other.
_PIN_GAP = 16
_MICROSECONDS_IN = {"s": 1e6, "ms": 1e3, "us": 1.0}

Points = dict[int, Timing]
"""By size, in order."""
_Timings = dict[RowKey, list[Timing]]


@dataclass(frozen=True)
class _Curve:
    name: str
    style: str
    points: Points
    failed: frozenset[int] = frozenset()


@dataclass(frozen=True)
class _Axis:
    """Maps figures to a stretch of the picture."""

    ticks: dict[float, str]
    low: float
    high: float
    start: float
    stop: float
    scale: Callable[[float], float] = math.log2

    def place(self, figure: float) -> float:
        low, high = self.scale(self.low), self.scale(self.high)
        return round(self.start + (self.scale(figure) - low) / (high - low) * (self.stop - self.start), 1)


def draw_plots(report: PerfReport) -> Iterator[Element]:
    """A pair of plots for each dtype, reduction and root, with those that failed first."""
    now, before = timings_by_key(report.rows), timings_by_key(report.baseline.rows if report.baseline else ())
    failed = {RowKey(breach.series, breach.size, breach.in_place) for breach in report.breaches}
    failed |= {key for key, timings in now.items() if any(timing.wrong for timing in timings)}
    all_series = dict.fromkeys(key.series for key in now if key.size)
    by_series = {series: _curves(series, now, before, failed) for series in all_series}
    ordered = sorted(by_series.items(), key=lambda item: not any(curve.failed for curve in item[1]))
    figures = [_figure(report, series, curves) for series, curves in ordered]
    yield from figures[:_OPEN_SERIES]
    if rest := figures[_OPEN_SERIES:]:
        yield tag("details.rest", tag("summary", f"{len(rest):,} more"), rest)


def _curves(series: PerfSeries, now: _Timings, before: _Timings, failed: set[RowKey]) -> list[_Curve]:
    curves = []
    for in_place, name in ((False, "plain call"), (True, "in place")):
        style = "in-place" if in_place else "plain"
        if points := _points(before, series, in_place):
            curves.append(_Curve(f"baseline, {name}", f"{style}.baseline", points))
        if points := _points(now, series, in_place):
            failed_sizes = frozenset(size for size in points if RowKey(series, size, in_place) in failed)
            curves.append(_Curve(name, style, points, failed_sizes))
    return curves


def _points(timings: _Timings, series: PerfSeries, in_place: bool) -> Points:
    """Pick one curve's timing at each size: of several cycles, the middle one."""
    points = {}
    for key, cycles in timings.items():
        if key.size and (key.series, key.in_place) == (series, in_place):
            middle = median_low(timing.time_us for timing in cycles)
            points[key.size] = next(timing for timing in cycles if timing.time_us == middle)
    return dict(sorted(points.items()))


def _figure(report: PerfReport, series: PerfSeries, curves: list[_Curve]) -> Element:
    timings = [timing for curve in curves for timing in curve.points.values()]
    x, gate = _size_axis([size for curve in curves for size in curve.points]), report.settings.min_busbw
    pins = _pins(report.switches_of(series.dtype), x)
    bandwidth = _bandwidth_axis(max(gate or 0, *(timing.busbw for timing in timings)))
    time = _time_axis([timing.time_us for timing in timings])
    floor = tag("line.gate", x1=_LEFT, x2=_RIGHT, y1=bandwidth.place(gate), y2=bandwidth.place(gate)) if gate else None
    keys = [(f"line.{curve.style}", curve.name) for curve in curves] + ([("line.gate", "--min-busbw")] if gate else [])
    return tag(
        "figure.plots",
        tag("figcaption", f"{report.settings.op}, {series.describe()}"),
        _plot("bus bandwidth, GB/s", x, bandwidth, curves, lambda timing: timing.busbw, pins, floor),
        _plot("time of a call", x, time, curves, lambda timing: timing.time_us, pins, None),
        tag(
            "p.legend",
            (tag("span", tag("svg.sample", tag(style, x2=24, y1=5, y2=5)), name) for style, name in keys),
            tag("span", tag("i.key.fail", "✕"), "wrong bytes, or a gate failed")
            if any(curve.failed for curve in curves)
            else None,
        ),
        tag(
            "ol.switches",
            (tag("li", tag("b.pin", str(n)), " ", "; ".join(names)) for n, names in enumerate(pins.values(), start=1)),
        ),
    )


def _pins(switches: dict[str, tuple[int, ...]], x: _Axis) -> dict[float, list[str]]:
    """The switches' names, by where their pin stands."""
    pins: dict[float, list[str]] = {}
    for size, name in sorted((size, name) for name, sizes in switches.items() for size in sizes):
        if x.low <= size <= x.high:
            near = next((at for at in pins if x.place(size) - at < _PIN_GAP), x.place(size))
            pins.setdefault(near, []).append(f"{exact_size(size)}: {name}")
    return pins


def _plot(
    title: str,
    x: _Axis,
    y: _Axis,
    curves: list[_Curve],
    figure_of: Callable[[Timing], float],
    pins: dict[float, list[str]],
    extra: Element | None,
) -> Element:
    grid = [
        (
            tag("line.rule", x1=_LEFT, x2=_RIGHT, y1=y.place(tick), y2=y.place(tick)),
            tag("text.left", label, x=_LEFT - 6, y=y.place(tick), dy=4),
        )
        for tick, label in y.ticks.items()
    ]
    sizes = [tag("text", label, x=x.place(tick), y=_BOTTOM + 18) for tick, label in x.ticks.items()]
    switches = [
        (
            tag("line.switch-line", x1=at, x2=at, y1=_TOP - 6, y2=_BOTTOM),
            tag("circle.pin-head", cx=at, cy=_TOP - 13, r=8),
            tag("text.pin-number", str(number), x=at, y=_TOP - 9),
        )
        for number, at in enumerate(pins, start=1)
    ]
    lines = (_draw_curve(curve, x, y, figure_of) for curve in curves)
    label = tag("text", "size", x=(_LEFT + _RIGHT) // 2, y=_HEIGHT - 3)
    picture = tag("svg", grid, sizes, label, switches, extra, lines, role="img", aria_label=f"{title} against size")
    picture.set("viewBox", f"0 0 {_WIDTH} {_HEIGHT}")
    return tag("div.plot", tag("p.muted", title), picture)


def _draw_curve(curve: _Curve, x: _Axis, y: _Axis, figure_of: Callable[[Timing], float]) -> Iterator[Element]:
    places = {size: (x.place(size), y.place(figure_of(timing))) for size, timing in curve.points.items()}
    yield tag(f"polyline.{curve.style}", points=" ".join(f"{left},{top}" for left, top in places.values()))
    for size, timing in curve.points.items():
        words = f"{curve.name}, {exact_size(size)}: {spell_time(timing.time_us / 1e6)}, busbw {timing.busbw:.3g} GB/s"
        left, top = places[size]
        yield tag(f"circle.{curve.style}", tag("title", words), cx=left, cy=top, r=3)
        if size in curve.failed:
            yield tag("text.failure", "✕", tag("title", words), x=left, y=top, dy=5)


def _size_axis(sizes: Sequence[int]) -> _Axis:
    low, high = math.floor(math.log2(min(sizes))), math.ceil(math.log2(max(sizes)))
    if low == high:
        low, high = max(0, low - 1), high + 1
    powers = range(high, low - 1, -math.ceil((high - low + 1) / _MOST_TICKS))
    return _Axis({2**power: rough_size(2**power) for power in powers}, 2**low, 2**high, _LEFT, _RIGHT)


def _bandwidth_axis(most: float) -> _Axis:
    most = max(most, 1e-12)
    unit = 10.0 ** math.floor(math.log10(most) - 1)
    step = next(unit * factor for factor in (2, 5, 10, 20, 50) if most <= unit * factor * (_MOST_TICKS - 2))
    ticks = [step * number for number in range(math.ceil(most / step) + 1)]
    return _Axis({tick: f"{tick:.3g}" for tick in ticks}, 0, ticks[-1], _BOTTOM, _TOP, float)


def _time_axis(times: Sequence[float]) -> _Axis:
    low = math.floor(math.log10(min(times)))
    powers = range(low, max(low + 1, math.ceil(math.log10(max(times)))) + 1)
    ticks = {10.0**power: _spell_tick(10.0**power) for power in powers}
    return _Axis(ticks, min(ticks), max(ticks), _BOTTOM, _TOP)


def _spell_tick(microseconds: float) -> str:
    unit = next((unit for unit, scale in _MICROSECONDS_IN.items() if microseconds >= scale), "us")
    return f"{microseconds / _MICROSECONDS_IN[unit]:g} {unit}"

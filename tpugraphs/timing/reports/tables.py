"""Words the details of an estimate: its tables, its findings and its doubts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePath

import pandas as pd

from tpugraphs.base.sections import Table
from tpugraphs.base.text import duration, size
from tpugraphs.timing.reports.diagnosis.buffers import BufferEstimate
from tpugraphs.timing.reports.diagnosis.evidence import Finding
from tpugraphs.timing.reports.kernel_rows import KernelEstimate, grouped

_ROUTES = {
    "compiled": "The kernels are the compiler's own.",
    "predicted": "The kernels are predicted, not compiled.",
}
_UNKNOWN_SHOWN = 5
_BUFFERS_SHOWN = 5
_LEAST_SHOWN_SHARE = 0.01  # A finding's smaller effects on time or memory are not mentioned.

# These widths keep each table within a terminal's 80 columns.
_KERNEL_WIDTHS = {"kernel": 31, "module": 18, "source": 18}
_BUFFER_WIDTHS = {"alive at the peak": 28, "source": 33}
_BREAKDOWN_WIDTH = 60  # The keys of a breakdown share this.


def kernel_table(kernels: Sequence[KernelEstimate], top: int) -> Table:
    """Lists the `top` groups of kernels that take longest, and sums up the rest."""
    groups = grouped(kernels)
    # The layers of a Keras model are all called from one line, so their modules tell more.
    computing = [kernel for _, kernel in groups if kernel.flops]
    sources = {kernel.source for kernel in computing}
    modules = {kernel.module for kernel in computing}
    shows_modules = len(sources) == 1 and len(modules) > 1

    rows = [
        [
            title,
            duration(kernel.total_seconds),
            f"{kernel.count:,}",
            f"{kernel.bound}?" if kernel.unknown else kernel.bound,
            f"{kernel.padding_waste:.0%}",
            (kernel.module or "-") if shows_modules else _line(kernel.source),
        ]
        for title, kernel in groups[:top]
    ]
    others = [kernel for _, kernel in groups[top:]]
    if others:
        seconds = sum(kernel.total_seconds for kernel in others)
        runs = sum(kernel.count for kernel in others)
        rows.append([f"{len(others):,} others", duration(seconds), f"{runs:,}"])
    titles = ["kernel", "time", "runs", "bound", "padding", "module" if shows_modules else "source"]
    return Table(titles, rows, sums=1 if others else 0, widths=_KERNEL_WIDTHS)


def breakdown_table(breakdown: pd.DataFrame, top: int) -> Table:
    """Lists the `top` rows of what `Estimate.by` returns, and sums up the rest."""
    keys = [str(key) for key in breakdown.index.names]
    table = breakdown.reset_index()
    if "line" in keys:
        table["line"] = table.line.map(_line)
    rows = [
        [*names, duration(seconds), f"{share:.0%}"]
        for *names, seconds, share in table[:top].to_numpy()
    ]
    others = table[top:]
    if not others.empty:
        names = [f"{len(others):,} others"] + [""] * (len(keys) - 1)
        rows.append([*names, duration(others.seconds.sum()), f"{others.share.sum():.0%}"])
    widths = dict.fromkeys(keys, _BREAKDOWN_WIDTH // len(keys))
    return Table([*keys, "time", "share"], rows, sums=0 if others.empty else 1, widths=widths)


def buffer_table(buffers: Sequence[BufferEstimate]) -> Table:
    """Lists the largest arrays at the peak. Those of one shape and one source share a row."""
    sizes: Counter[tuple[str, str]] = Counter()
    counts: Counter[tuple[str, str]] = Counter()
    for buffer in buffers:
        source = _line(buffer.source)
        sizes[buffer.shape, source] += buffer.bytes
        counts[buffer.shape, source] += 1
    rows = [
        [shape, f"{counts[shape, source]:,}", size(total_bytes), source]
        for (shape, source), total_bytes in sizes.most_common(_BUFFERS_SHOWN)
    ]
    return Table(["alive at the peak", "arrays", "size", "source"], rows, widths=_BUFFER_WIDTHS)


def finding_paragraphs(findings: Sequence[Finding], seconds: float, peak_bytes: int) -> list[str]:
    """Returns each finding's advice, with a blank line between any two."""
    paragraphs = []
    for finding in findings:
        paragraphs += ["", _described(finding, seconds, peak_bytes)]
    return paragraphs[1:]


def doubts(
    route: str, unmeasured_device: str | None, unknown: Sequence[Mapping[str, str | None]]
) -> list[str]:
    """Says what an estimate rests on, and names the parts whose cost it does not know."""
    lines = [_ROUTES[route]]
    if unmeasured_device:
        lines.append(f"The model has seen no measurement of a {unmeasured_device}.")
    for part in unknown[:_UNKNOWN_SHOWN]:
        lines.append(f"Unknown: {part['name']}{_at(part['source'])}: {part['cause']}.")
    left_out = len(unknown) - _UNKNOWN_SHOWN
    if left_out > 0:
        lines.append(f"{left_out:,} more are unknown. --json lists them all.")
    return lines


def _described(finding: Finding, seconds: float, peak_bytes: int) -> str:
    """Returns a finding's advice, with what following it would save and cost."""
    time_share = finding.seconds / seconds
    gains = []
    if time_share >= _LEAST_SHOWN_SHARE:
        gains.append(f"{duration(finding.seconds)} ({time_share:.0%})")
    if finding.bytes >= _LEAST_SHOWN_SHARE * peak_bytes:
        gains.append(f"{size(finding.bytes)} of the peak")
    price = ""
    if time_share <= -_LEAST_SHOWN_SHARE:
        price = f", and take {duration(-finding.seconds)} more"
    place = _at(finding.source)
    return f"To change{place}: {finding.advice} That would save {' and '.join(gains)}{price}."


def _line(source: str | None) -> str:
    """Returns a "path/file.py:line" without its folders."""
    return PurePath(source or "-").name


def _at(source: str | None) -> str:
    return f" at {_line(source)}" if source else ""

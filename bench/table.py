"""The table of figures, which lives between two markers of a Markdown page."""

from typing import NamedTuple

import numpy as np

START, END = "<!-- figures: start -->", "<!-- figures: end -->"
HEADER = (
    "Task",
    "Through",
    "Size",
    "Warm, ms",
    "First call, s",
    "Peak MB",
    "Peer",
    "Warm ratio",
    "First-call ratio",
    "Peer's MB",
    "Gap",
)


class Figures(NamedTuple):
    first: float | None
    warm: float
    mb: float
    answer: list[float]


class Measured(NamedTuple):
    """A side's figures for each size that it finished, and why it stopped early."""

    sizes: list[Figures]
    failure: str | None = None


def number(value):
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def count(size):
    scale, suffix = (10**6, "M") if size >= 10**6 else (10**3, "k")
    return f"{size / scale:g}{suffix}" if size >= 1000 else str(size)


def ratio(value, target):
    text = f"{value:.1f}×" if 0.1 <= value < 10 else f"{number(value)}×"
    return text if value >= target else f"**{text}**"


def gap(ours, theirs):
    """The largest relative difference, among the numbers that both sides give."""
    shared = min(len(ours), len(theirs))
    ours, theirs = np.array(ours[:shared]), np.array(theirs[:shared])
    return np.max(np.abs(ours - theirs) / np.maximum(np.abs(theirs), 1e-300), initial=0)


def row(task, interface, measured):
    """An interface's cells and its faults, from what every side of `task` measured."""
    ours = measured[interface].sizes
    faults = [
        f"{side} failed: {measured[side].failure}"
        for side in (interface, *task.peers)
        if measured[side].failure
    ]
    gaps = {
        side: np.max([gap(a.answer, b.answer) for a, b in pairs])
        for side, other in measured.items()
        if side != interface and (pairs := list(zip(ours, other.sizes, strict=False)))
    }
    faults += [f"differs from {s}" for s, g in gaps.items() if not g <= task.tolerance]
    if not all(np.isfinite(each.answer).all() for each in ours):
        faults.append("no finite answer")

    names, warm, first, memory = [], [], [], []
    for place, own in enumerate(ours):
        peers = {
            name: measured[name].sizes[place]
            for name in task.peers
            if place < len(measured[name].sizes)
        }
        if peers:
            names.append(min(peers, key=lambda name: peers[name].warm))
            warm.append(ratio(peers[names[-1]].warm / own.warm, task.target))
            memory.append(number(min(each.mb for each in peers.values())))
            if own.first:
                peer_first = min(peer.first or peer.warm for peer in peers.values())
                first.append(ratio(peer_first / own.first, 1))
    names = names[:1] if len(set(names)) == 1 else names
    aim = f" (aim {task.target:g}×)" if names and task.target != 2 else ""
    agreement = (
        [f"{np.max(list(gaps.values())):.0e}"] if gaps and ours[0].answer else []
    )
    cells = (
        [task.name],
        [interface],
        map(count, task.sizes[: len(ours)]),
        [number(1000 * each.warm) for each in ours],
        [number(each.first) for each in ours if each.first],
        [number(each.mb) for each in ours],
        [" · ".join(names) + aim],
        warm,
        first,
        memory,
        [*agreement, *(f"**{fault.replace('|', '/')}**" for fault in faults)],
    )
    return [" · ".join(cell) for cell in cells], faults


def line(cells):
    return "| " + " | ".join(cells) + " |"


def save(page, rows, order, machine):
    """Put `rows` in the page, and keep its other rows that `order` still lists."""
    before, rest = page.read_text().split(START)
    table, after = rest.split(END)
    lines = [*table.splitlines(), *map(line, rows)]
    known = {tuple(text[2:].split(" | ")[:2]): text for text in lines}
    kept = [known[key] for key in order if key in known]
    head = [line(HEADER), line(["---"] * len(HEADER))]
    whole = [before + START, "", f"{machine}.", "", *head, *kept, "", END + after]
    page.write_text("\n".join(whole))

"""A measured figure, and the command line that every benchmark shares."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Figure:
    """Our figure beside a peer's. With a peer, both are rates: more is better."""

    name: str
    unit: str
    ours: float
    peer: float | None = None
    peer_name: str = ""
    goal: float | None = None  # The least ratio to the peer that was aimed for.
    note: str = ""


def as_markdown(figures: Sequence[Figure]) -> str:
    lines = ["| Work | Ours | Peer | Ratio | Goal | Note |", "|---|---|---|---|---|---|"]
    for figure in figures:
        peer = ratio = goal = ""
        if figure.peer:
            peer, ratio = f"{_number(figure.peer)} ({figure.peer_name})", f"{figure.ours / figure.peer:.2f}x"
            if figure.goal:
                goal = f"{figure.goal:g}x, {'met' if figure.ours / figure.peer >= figure.goal else 'MISSED'}"
        lines.append(
            f"| {figure.name} | {_number(figure.ours)} {figure.unit} | {peer} | {ratio} | {goal} | {figure.note} |"
        )
    return "\n".join(lines)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def options(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--quick", action="store_true", help="small sizes, which show only that the script works")
    return parser


def main(measure: Callable[[str, bool], list[Figure]]) -> None:
    arguments = options(measure.__doc__).parse_args()
    print(as_markdown(measure(arguments.device, arguments.quick)))

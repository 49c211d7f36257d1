"""What became of each slide in a result that is made slide by slide."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SlideOutcome:
    """A slide that was read to its end. With no tiles it is empty."""

    tiles: int
    mpp: float  # Of the slide's level 0.
    enlarged: bool
    width_px: int
    height_px: int

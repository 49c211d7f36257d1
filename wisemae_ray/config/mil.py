from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class MilSettings:
    """The slide classifiers."""

    models: list[str] = field(default_factory=lambda: ["wise"])
    """Models to train."""
    seeds: int = 3
    """Times that each model is trained."""
    epochs: int = 200
    """Most passes over the training slides."""
    lr: float = 2e-4
    """Learning rate."""
    max_bag: int | None = None
    """Most tiles of a slide in a training step."""

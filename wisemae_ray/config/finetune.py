from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings:
    """Training an encoder and a head together."""

    epochs: int = 100
    """Most passes over the training set."""

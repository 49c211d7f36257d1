"""The tiles that an encoder of ours was trained on, as its config.json states them."""

from dataclasses import dataclass
from typing import Any, Self

from wisemae_ray.config.tiles import TileColour, TileSettings


@dataclass(frozen=True)
class TileLook:
    mpp: float | None = None  # A folder of tile images has no known scale.
    tile_px: int | None = None
    colour: TileColour = "stored"

    @classmethod
    def of(cls, tiles: TileSettings) -> Self:
        return cls(tiles.mpp, tiles.size, tiles.colour)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        stated = config.get("wisemae", {})
        return cls(stated.get("mpp"), stated.get("tile_px"), stated.get("colour", cls.colour))

    def for_config(self) -> dict[str, Any]:
        """The config enters the key of features, so a default colour stays out of it."""
        colour = {} if self.colour == TileLook.colour else {"colour": self.colour}
        return {"wisemae": {"mpp": self.mpp, "tile_px": self.tile_px, **colour}}

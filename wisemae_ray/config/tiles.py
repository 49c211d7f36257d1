from dataclasses import dataclass
from typing import Literal

from wisemae_ray.config.checks import operational, require, require_between

TileColour = Literal["stored", "icc", "macenko", "reinhard"]


@dataclass(frozen=True, kw_only=True)
class TileSettings:
    """How regions are scored and selected, and how tiles are cut."""

    mpp: float | None = None
    """The scale of a tile in microns per pixel. By default it is 0.25, which is 40x. With `encoder` or
    `--config adapt`, it is that encoder's own scale, or 0.5 if it states none."""
    score_mpp: float = 1.0
    """The microns per pixel at which regions are scored. 1.0 is 10x."""
    size: int = 224
    """The side of a tile, and of a scored region, in pixels."""
    wavelet: str = "db4"
    """The wavelet that scores the regions. Any discrete wavelet of PyWavelets will do."""
    keep: float = 0.2
    """The share of a slide's tissue regions to select. Their number is rounded up."""
    max_per_slide: int | None = None
    """The most tiles to take from one slide. The best regions come first."""
    strategy: Literal["wavelet", "random", "diverse"] = "wavelet"
    """`wavelet` selects the regions of highest energy, and `random` is its control. `diverse` selects regions of high
    energy that also differ from each other."""
    children: Literal["all", "center"] = "all"
    """Whether to cut all tissue tiles of a selected region, or only its central one."""
    min_tissue: float = 0.25
    """The share of a region, and of a tile, that must be tissue."""
    exclude_ink: bool = True
    """Leave out what looks like pen marks. If this is false, only black is left out."""
    colour: TileColour = "stored"
    """`stored` keeps the file's colours, and `icc` applies the scanner's colour profile. `macenko` and `reinhard`
    normalise each slide's stain. An encoder of ours that was trained on corrected colours asks for them again."""
    # A slide's fingerprint covers the content of its files in these folders, so the key need not hold a path.
    include_areas: str | None = operational(None)
    """A folder of QuPath annotations, one `ID.geojson` for each slide. Only the areas drawn there are used."""
    exclude_areas: str | None = operational(None)
    """A folder of QuPath annotations, named `ID.geojson`. The areas drawn there are left out."""
    reader: Literal["auto", "cucim", "tifffile", "openslide"] = operational("auto")
    """The library that decodes the slides."""
    enlarge: bool = operational(False)
    """Go on even if most slides are coarser than `tiles.mpp` and must be enlarged."""
    stall_timeout_s: float = operational(600.0)
    """Give a slide up if reading it makes no progress for this many seconds."""

    @property
    def tile_mpp(self) -> float:
        return self.mpp or 0.25

    def __post_init__(self) -> None:
        require_between("tiles.mpp", self.mpp, 0.05, 20)
        require_between("tiles.score_mpp", self.score_mpp, 0.05, 32 * self.tile_mpp)
        require(_is_discrete_wavelet(self.wavelet), "tiles.wavelet", self.wavelet, "a discrete wavelet, such as db4")
        require(0 < self.min_tissue <= 1, "tiles.min_tissue", self.min_tissue, "above 0 and at most 1")
        require_between("tiles.size", self.size, 16, 2048)
        require(0 < self.keep <= 1, "tiles.keep", self.keep, "above 0 and at most 1")
        require_between("tiles.max_per_slide", self.max_per_slide, 1)
        require_between("tiles.stall_timeout_s", self.stall_timeout_s, 1, 86400)


def _is_discrete_wavelet(name: str) -> bool:
    if name == TileSettings.wavelet:  # Spares most commands the import.
        return True
    import pywt

    return name in pywt.wavelist(kind="discrete")

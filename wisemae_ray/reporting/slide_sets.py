"""The slides of a tiles or features result, and pictures of them.

Pictures come from the workspace's thumbnails and the slide's own pyramid, never from its label or macro
photograph, which can name the patient.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import cv2
import numpy as np
import pandas as pd
from upath import UPath

from wisemae_ray.workspace.files import read_table
from wisemae_ray.workspace.ledger import parse_record

CLOSE_UP_PX = 160
_COLUMNS = ["slide_id", "path", "status", "reason", "mpp", "tiles", "width_px", "height_px", "fingerprint"]


@dataclass(frozen=True)
class SlideSet:
    folder: UPath
    slides: pd.DataFrame  # manifest.csv, by slide_id.

    @classmethod
    def of(cls, folder: UPath) -> "SlideSet":
        if (folder / "manifest.csv").exists():
            return cls(folder, read_table(folder / "manifest.csv").set_index("slide_id"))
        records = (parse_record(path.read_bytes()) for path in sorted(folder.glob("ledger/*.json")))
        rows = [
            asdict(record) | (asdict(record)["outcome"] or {})
            for record in records
            if record and record.status != "started"
        ]
        return cls(folder, pd.DataFrame(rows, columns=_COLUMNS).set_index("slide_id"))

    def extent_px(self, slide_id: str) -> tuple[int, int]:
        return int(self.slides.at[slide_id, "width_px"]), int(self.slides.at[slide_id, "height_px"])

    def thumbnail(self, slide_id: str, longest_px: int | None = None) -> np.ndarray:
        path = self.folder / "thumbnails" / f"{slide_id}.jpg"
        image = cv2.imdecode(np.frombuffer(path.read_bytes() or b"\0", np.uint8), cv2.IMREAD_COLOR_RGB)
        if image is None:
            raise ValueError(f"{path} is damaged")
        if longest_px is None:
            return image
        scale = longest_px / max(image.shape[:2])
        size = [max(1, round(side * scale)) for side in image.shape[1::-1]]
        return cv2.resize(image, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)

    def regions(self, slide_id: str) -> pd.DataFrame:
        with (self.folder / "regions" / f"{slide_id}.parquet").open("rb") as file:
            return pd.read_parquet(file)

    def close_ups(self, slide_id: str, coords: Sequence[Sequence[int]], size_px: int) -> list[np.ndarray]:
        return []

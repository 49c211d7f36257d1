import pandas as pd
import pytest

from wisemae_ray.cohort.exclusions import Exclusions
from wisemae_ray.errors import InputError

BARCODE = "TCGA-49-4506-01Z-00-DX3.a05a3969"
PATHS = dict.fromkeys(["007", "8", "left lung 2", "left", "é.1", BARCODE])


def left_out(*entries):
    exclusions = Exclusions.read([str(entry) for entry in entries])
    return sorted(PATHS.keys() - exclusions.without(PATHS).keys()), " ".join(exclusions.notes())


def test_names_match_as_in_a_label_table_and_a_stray_one_is_named():
    names, notes = left_out("7", "/scans/é.1.SVS", "TCGA-49-4506", "nobody")

    assert names == ["007", BARCODE, "é.1"]
    assert "match no slide (1): nobody" in notes


@pytest.mark.parametrize(
    "text",
    [
        "007.svs\nleft lung 2\n",
        "slide_id\r\n007\r\n\r\nleft lung 2.svs",
        "007;out of focus\nleft lung 2;8\n",
        "row,Slide ID,why\n8,007,blur\n9,left lung 2,pen\n",
        "slide_id,focus,flags\n007,0.1,faded stain\n8,0.7,\nleft lung 2,0.6,dim scan\n",
    ],
)
def test_a_file_lists_them(tmp_path, text):
    (tmp_path / "bad.txt").write_text(text)

    assert left_out(tmp_path / "bad.txt") == (
        ["007", "left lung 2"],
        "Slides that exclude_slides leaves out (2): 007, left lung 2.",
    )


def test_a_missing_file_and_a_list_of_everything_are_refused(tmp_path):
    pd.DataFrame({"slide_id": list(PATHS)}).to_excel(tmp_path / "all.xlsx", index=False)

    with pytest.raises(InputError, match=r"bad\.csv is not a file"):
        left_out(tmp_path / "bad.csv")
    with pytest.raises(InputError, match="all 6 slides"):
        left_out(tmp_path / "all.xlsx")


def test_a_table_whose_column_of_slides_is_empty_is_refused(tmp_path):
    (tmp_path / "bad.csv").write_text("slide_id,why\n,007 is blurred\n")

    with pytest.raises(InputError, match="'slide_id' is empty"):
        left_out(tmp_path / "bad.csv")

import openpyxl
import pandas as pd
import pytest

from tests.cohort.cohorts import cohort_from, column, csv_of, touch
from wisemae_ray.config.pretrain import PretrainSettings
from wisemae_ray.errors import InputError

SLIDES = ["001.svs", "b.2.tif", "çé 3.SVS"]
CLEAN = "slide_id,patient,label,mpp\n001,P1,tumor,0.25\nb.2,P2,normal,0.5\nçé 3,P2,normal,\n"
LABELS = {"001": "tumor", "b.2": "normal", "çé 3": "normal"}
SAVED_AS = {
    "clean": CLEAN,
    "excel": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "excel on windows": CLEAN.replace(",", ";").encode("cp1252"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r"),
    "european": "sep=;\n" + CLEAN.replace(",", ";").replace("0.", "0,"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaced": CLEAN.replace(",", " , "),
    "title": "Lung cohort, March\n\nPatient,,Diagnosis,\n" + CLEAN + ",,,\nTotal,3,,0.75\n",
    "words": CLEAN.replace("slide_id,patient,label,mpp", "Slide ID,Case ID,Diagnosis,MPP (µm)"),
    "extensions": CLEAN.replace("001", "C:\\scans\\001.svs").replace("b.2", "b.2.TIF"),
    "lost zeros": CLEAN.replace("001", "1"),
    "split accents": CLEAN.replace("é", "e\u0301"),
    "cases": CLEAN.replace("3,P2,normal", "3,P2,Normal."),
    "twice": CLEAN + CLEAN,
}


@pytest.mark.parametrize("text", SAVED_AS.values(), ids=SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    cohort = cohort_from(tmp_path, SLIDES, text)

    assert column(cohort, "label") == LABELS
    assert cohort.slides["patient"].tolist() == ["P1", "P2", "P2"]
    assert cohort.mpps == {"001": 0.25, "b.2": 0.5}


def test_a_workbook_with_notes_numbers_and_merged_cells(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me", "Exported in March"])
    sheet = book.create_sheet("Slides")
    for row in [["Title"], [], ["Slide", "Patient", "Label"], [1, 11, 1], ["b.2", 12, 0], ["çé 3", None, 0]]:
        sheet.append([None, *row])
    sheet.merge_cells("C5:C6")
    book.save(tmp_path / "labels.xlsx")

    cohort = cohort_from(tmp_path, SLIDES, labels=str(tmp_path / "labels.xlsx"))

    assert cohort.slides["label"].tolist() == ["1", "0", "0"]
    assert cohort.slides["patient"].tolist() == ["11", "12", "12"]


def test_blanks_are_no_class_and_mismatches_are_counted_and_named(tmp_path):
    slides = [f"{name}.svs" for name in "abcdef"]
    cohort = cohort_from(tmp_path, slides, "slide,label\na,1.0\nb,0\nc,\nd,N/A\ne,None\ngone,1\n")

    assert cohort.slides["label"].tolist() == ["1", "0", None, None, "None", None]
    notes = "\n".join(cohort.notes)
    assert "without a row, so unlabelled (1): f." in notes
    assert "blank label, so unlabelled (2): c, d." in notes
    assert "without a slide (1): gone." in notes


def test_ids_that_differ_only_in_zeros_stay_apart(tmp_path):
    cohort = cohort_from(
        tmp_path, ["7.svs", "007.svs", "08.svs", "1.10.svs"], "slide,label\n7,a\n007,b\n08,c\n8,d\n1.1,e\n"
    )
    assert column(cohort, "label") == {"007": "b", "08": "c", "1.10": None, "7": "a"}


@pytest.mark.parametrize("header", ["patient,label\n", "id,subtype\n", "Fall,Befund\n"])
def test_labels_per_patient_reach_their_slides(tmp_path, header):
    slides = ["P1_A.svs", "P1_B.svs", "P12-A.svs", "P13.svs", "P2x.svs", "TCGA-05-4250-01Z-00-DX1.abc.svs"]
    cohort = cohort_from(tmp_path, slides, header + "P1,a\nP12,b\nP13,b\nP2,c\nTCGA-05-4250,d\n")

    assert cohort.slides["label"].tolist() == ["b", "b", "a", "a", None, "d"]
    assert cohort.slides["patient"].tolist() == ["P12", "P13", "P1", "P1", "P2x", "TCGA-05-4250"]


def test_a_slide_table_joins_a_clinical_table(tmp_path):
    clinical, slides = "PATIENT,age,isMSIH\nA,61,yes\nB,70,no\n", "PATIENT,FILENAME\nA,x.h5\nA,y.h5\nB,z.h5\n"
    cohort = cohort_from(tmp_path, ["x.svs", "y.svs", "z.svs"], clinical, slides, label_column="isMSIH")
    assert column(cohort, "label") == {"x": "yes", "y": "yes", "z": "no"}


def test_a_slide_without_a_row_belongs_to_the_patient_it_is_named_after(tmp_path):
    cohort = cohort_from(tmp_path, ["0007-DX1.svs", "0007-DX2.svs"], "slide,patient,label\n0007-DX1,0007,a\n")
    assert cohort.slides[["patient", "label"]].to_numpy().tolist() == [["0007", "a"], ["0007", None]]


@pytest.mark.parametrize("header", ["Patient Code", "PatID", "pt_id", "anonymised_patient_id", "Subject Nr", "MRN"])
def test_a_person_is_found_under_many_headers_and_comes_before_their_cases(tmp_path, header):
    cohort = cohort_from(tmp_path, ["a.svs", "b.svs"], f"slide,case_id,{header},label\na,C1,P,x\nb,C2,P,y\n")
    assert cohort.slides["patient"].tolist() == ["P", "P"]


def test_an_unused_column_that_looks_like_a_split_is_named(tmp_path):
    rows = "".join(f"P{n // 2},s{n},{'ab'[n % 2]},{'test' if n < 4 else 'train'}\n" for n in range(16))
    slides = [f"s{n}.svs" for n in range(16)]

    assert "Column 'set' of" in cohort_from(tmp_path, slides, "patient,slide,label,set\n" + rows).notes[0]
    assert not cohort_from(tmp_path, slides, "patient,slide,label,split\n" + rows).notes


def test_the_table_also_describes_the_slides_to_pretrain_on(tmp_path):
    table = "slide,patient,label,mpp\nP01_A,P01,a,\nTCGA-05-4250-DX1,uuid,b,\nC:\\scans\\x.svs,p01,,0.5\nP01_Z,Q,,\n"
    others = ["P01_B.svs", "P012.svs", "P01_Z.svs", "TCGA-05-4250-TS1.svs", "x.svs"]
    pretrain = PretrainSettings(slides=touch(tmp_path / "others", *others))

    cohort = cohort_from(tmp_path, ["P01_A.svs", "TCGA-05-4250-DX1.svs"], table, pretrain=pretrain)

    assert cohort.patients == {"P01_B": "P01", "P012": "P012", "P01_Z": "Q", "TCGA-05-4250-TS1": "uuid", "x": "P01"}
    assert cohort.mpps == {"x": 0.5}


def test_a_barcode_without_its_uuid_finds_only_its_own_slide(tmp_path):
    slides = ["TCGA-05-4250-01Z-00-DX1.aa.svs", "TCGA-05-4250-01Z-00-DX10.bb.svs", "TCGA-05-4250-11A-01-TS1.cc.svs"]
    cohort = cohort_from(tmp_path, slides, "slide,label\nTCGA-05-4250-01Z-00-DX1,a\nTCGA-05-4250-11,b\n")
    assert cohort.slides["label"].tolist() == ["a", None, "b"]


def test_a_class_called_case_is_not_a_header(tmp_path):
    cohort = cohort_from(tmp_path, ["a.svs", "b.svs", "c.svs"], "gone,case\na,case\nb,control\nc,control\n")
    assert cohort.slides["label"].tolist() == ["case", "control", "control"]


def test_camelyon_s_full_reference_has_its_label_under_type(tmp_path):
    table = "image,type,class,center\ntest_065.tif,tumor,micro,1\nnormal_001.tif,normal,negative,0\n"
    cohort = cohort_from(tmp_path, ["test_065.tif", "normal_001.tif"], table)
    assert cohort.slides[["label", "site"]].to_numpy().tolist() == [["normal", "0"], ["tumor", "1"]]


@pytest.mark.parametrize("pattern", ["normal|tumor", "(?i)(NORMAL|TUMOR)/", r"slides/(?P<label>[nt]\w+)/"])
def test_a_pattern_ignores_the_folder_that_all_slides_share(tmp_path, pattern):
    slides = ["normal/a.svs", "tumor/b.svs", "other/c.svs"]
    cohort = cohort_from(tmp_path / "tumor", slides, label_pattern=pattern)
    assert cohort.slides["label"].tolist() == ["normal", "tumor", None]


@pytest.mark.parametrize(
    ("text", "settings", "cause"),
    [
        (CLEAN + "001.svs,P1,normal,\n", {}, "001 has the label 'tumor' in .*row 2, but 'normal' in .*row 5"),
        (CLEAN + "001,P9,tumor,\n", {}, "001 has the patient 'P1'"),
        (CLEAN.replace("0.5", "40x"), {}, "row 3: the mpp is '40x'"),
        (CLEAN.replace("0.5", "0,5"), {}, "row 3: '5' lies beyond"),
        (CLEAN.replace("P1", '"P1'), {}, "row 2: .*quotation mark"),
        (CLEAN.replace("3,P2", "3,"), {}, "row 4: çé 3 has no patient"),
        (b"PK\x03\x04" + bytes(range(256)), {}, "is not text"),
        (CLEAN, {"label_column": "grade"}, "no label_column 'grade'.*slide_id, patient, label, mpp"),
        (CLEAN, {"label_pattern": "("}, "not a regular expression"),
        (CLEAN, {"label_pattern": "LUAD"}, "matches no slide"),
        ("slide,class,subtype\n001,a,b\nb.2,c,d\n", {}, "'class' or 'subtype'.*label_column"),
        ("slide,label,split\n001,a,3\n", {}, "row 2: the split is '3'"),
        ("slide,label\nx,a\n", {}, "No row.*It has x; the slides are 001"),
        ("slide,label\n", {}, "no rows"),
        ("\n", {}, "is empty"),
        ("", {}, "is empty"),
    ],
)
def test_a_bad_table_is_refused_with_the_culprit(tmp_path, text, settings, cause):
    with pytest.raises(InputError, match=cause):
        cohort_from(tmp_path, SLIDES, text, **settings)


@pytest.mark.parametrize(
    ("name", "slide", "patient", "label"),
    [
        ("tcga_lung_subset.csv", "slide_id", "case_id", "oncotree_code"),
        ("tcga_kidney_subset.csv", "slide_id", "case_id", "oncotree_code"),
        ("gdc_sample_sheet.2023-08-14.tsv", "File Name", "Case ID", "Sample Type"),
    ],
)
def test_published_tables_are_read_as_they_are(tmp_path, real_data, name, slide, patient, label):
    path = real_data / "labels" / name
    table = pd.read_csv(path, sep="\t" if name.endswith("tsv") else ",", usecols=[slide, patient, label])
    table = table.set_index(table[slide].str.removesuffix(".svs"))

    cohort = cohort_from(tmp_path, table[slide], labels=str(path))

    assert column(cohort, "label") == table[label].to_dict()
    assert column(cohort, "patient") == table[patient].to_dict()
    assert column(cohort, "site") == table[patient].str[5:7].to_dict()


def test_a_gdc_manifest_is_said_to_have_no_labels(tmp_path, real_data):
    path = real_data / "labels/gdc_manifest.2020-09-06-TCGA-LUAD.txt"
    with pytest.raises(InputError, match=r"no column that is known to hold labels.*label_pattern"):
        cohort_from(tmp_path, pd.read_csv(path, sep="\t")["filename"], labels=str(path))


NODES = [f"patient_{person:03d}_node_{node}" for person in (4, 17) for node in range(2)]


@pytest.mark.parametrize(
    ("header", "settings"),
    [
        ("slide_id,label", {}),
        ("patient,stage", {}),
        ("patient,stage", {"slide_column": "patient", "label_column": "stage"}),
    ],
)
def test_camelyon17_nodes_belong_to_their_patient(tmp_path, header, settings):
    rows = "patient_004.zip,pN1\n" + "".join(f"{name}.tif,macro\n" for name in NODES)

    cohort = cohort_from(tmp_path, [f"{name}.tif" for name in NODES], f"{header}\n{rows}", **settings)

    assert cohort.slides["patient"].tolist() == ["patient_004"] * 2 + ["patient_017"] * 2
    assert cohort.classes == ["macro"] and cohort.slides["site"].isna().all()


def test_cptac_slides_belong_to_their_case(tmp_path):
    cohort = cohort_from(tmp_path, ["C3L-00001-21.svs", "C3L-00001-26.svs", "C3N-00002-21.svs"], label_pattern="C3[LN]")

    assert cohort.slides["patient"].tolist() == ["C3L-00001", "C3L-00001", "C3N-00002"]
    assert not cohort.notes


def test_slides_without_patients_are_never_split_in_silence(tmp_path):
    by_table = cohort_from(tmp_path, ["a1.svs", "b1.svs"], "slide_id,label\na1,x\nb1,y\n")
    by_pattern = cohort_from(tmp_path, [], label_pattern="^[ab]")

    assert all("No patient is given for 2 slides" in cohort.notes[0] for cohort in (by_table, by_pattern))


@pytest.mark.parametrize("blank", ["[Not Evaluated]", "[Unknown]", "[Discrepancy]", "not reported", "Unknown"])
def test_the_blanks_of_clinical_sheets_are_no_class(tmp_path, blank):
    cohort = cohort_from(tmp_path, ["a.svs", "b.svs", "c.svs"], f"slide,label\na,Positive\nb,{blank}\nc,Negative\n")

    assert cohort.classes == ["Negative", "Positive"]


def test_the_cohort_tells_its_columns_and_its_slides_of_unknown_patient(tmp_path):
    slides = ["a.svs", "P1_B.svs", "stray.svs", "TCGA-05-4250-01Z-00-DX1.svs"]

    cohort = cohort_from(tmp_path, slides, "Slide,MRN,label\na,P1,x\n")

    assert cohort.unidentified == {"stray"}
    assert cohort.columns == [
        f"{tmp_path}/table0.csv: slides from column 'Slide', patients from column 'MRN', labels from column 'label'."
    ]
    assert not cohort_from(tmp_path, slides, "Slide,label\na,x\n").unidentified


def test_messages_name_each_role_once_and_few_long_names(tmp_path):
    names = [f"{number}{'-long' * 12}" for number in range(6)]

    cohort = cohort_from(
        tmp_path,
        ["a.svs", *(f"{name}.svs" for name in names)],
        "Slide,label,age,sex\na,x,60,F\n",
        covariates=["age", "sex"],
    )

    assert "clinical variables from columns ('age', 'sex')" in cohort.columns[0]
    assert any(note.endswith(f"(6): {names[0]}, {names[1]} and 4 more.") for note in cohort.notes)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    "classes", ["bénin malin", "bösartig gutartig", "lesão não", "blød hård", "naïve treated", "20× 40×", "Crohn’s UC"]
)
def test_short_western_european_tables_keep_their_letters(tmp_path, classes, encoding):
    first, second = classes.split()
    table = f"slide;label\r\na;{first}\r\nb;{second}\r\n".encode(encoding)
    assert column(cohort_from(tmp_path, ["a.svs", "b.svs"], table), "label") == {"a": first, "b": second}


def test_an_accent_is_found_at_the_end_of_a_long_table(tmp_path):
    table = "slide,label,comment\n" + f"a,malin,{'x' * 1000}\n" * 300 + "b,bénin,\n"
    assert cohort_from(tmp_path, ["a.svs", "b.svs"], table.encode("cp1252")).classes == ["bénin", "malin"]


@pytest.mark.parametrize("names", [("007", "7"), ("007.ome", "7.ome"), ("007.ome.tif", "D:/scans/7.ome.tif")])
def test_a_slide_with_two_extensions_finds_its_row(tmp_path, names):
    cohort = cohort_from(tmp_path, ["007.ome.tif", "7.ome.tif"], "slide,label\n{},a\n{},b\n".format(*names))
    assert column(cohort, "label") == {"007.ome": "a", "7.ome": "b"}


@pytest.mark.parametrize(
    ("typed", "read", "note"),
    [
        ("AA Aa aa AA", "AA Aa aa AA", "tells classes apart (3): AA, Aa, aa"),
        ("B/B B/b b/b", "B/B B/b b/b", "tells classes apart"),
        ("AaBb aabb AABB", "AaBb aabb AABB", "tells classes apart"),
        ("RR rr", "RR rr", "tells classes apart"),
        ("Tumor tumor Tumor Normal", "Tumor Tumor Tumor Normal", "'tumor' as 'Tumor'"),
        ("AA aa AA AG GG", "AA AA AA AG GG", "'aa' as 'AA'"),
        ("I II ii II Ii", "I II II II II", "'ii' as 'II'"),
        ("M m M F", "M M M F", "'m' as 'M'"),
        ("+ - ++", "+ - ++", "No patient"),
        ("pos - pos", "pos - pos", "No patient"),
        ("LUAD - LUSC", "LUAD None LUSC", "blank label, so unlabelled (1): s1"),
    ],
)
def test_spellings_are_one_class_unless_they_are_genotypes(tmp_path, typed, read, note):
    rows = {f"s{n}": label for n, label in enumerate(typed.split())}

    cohort = cohort_from(tmp_path, [f"{name}.svs" for name in rows], csv_of("slide,label", rows.items()))

    assert list(map(str, cohort.slides["label"])) == read.split()
    assert note in "\n".join(cohort.notes)


def test_two_genotypes_for_one_slide_are_a_conflict(tmp_path):
    with pytest.raises(InputError, match="a has the label 'AA'"):
        cohort_from(tmp_path, ["a.svs", "b.svs"], "slide,label\na,AA\na,aa\nb,Aa\n")


TISSUES = ["TCGA-05-0001-01Z-00-DX1.a", "TCGA-05-0001-11A-01-TS1.b", "TCGA-05-0002-06A-01-TS1.c", "TCGA-05-0003-10A.d"]
SUBTYPES = [("TCGA-05-0001", "LUAD"), ("TCGA-05-0002", "LUSC"), ("TCGA-05-0003", "LUSC")]


@pytest.mark.parametrize(
    "table",
    [
        csv_of("patient,subtype", SUBTYPES),
        csv_of("slide_id,label", SUBTYPES),
        csv_of("id,label", [(name.replace("-", "."), label) for name, label in SUBTYPES]),
        csv_of("File Name,Project ID", [(name, dict(SUBTYPES)[name[:12]]) for name in TISSUES]),
    ],
    ids=["patients", "patients as slides", "from R", "repeated for each slide"],
)
def test_a_patient_s_label_does_not_reach_their_normal_tissue(tmp_path, table):
    cohort = cohort_from(tmp_path, [f"{name}.svs" for name in TISSUES], table)

    assert cohort.slides["label"].tolist() == ["LUAD", None, "LUSC", None]
    assert cohort.slides["patient"].tolist() == [name[:12] for name in TISSUES]
    assert cohort.notes == [
        f"Slides of normal tissue, which do not take their patient's label (2): {TISSUES[1]}, {TISSUES[3]}."
    ]


@pytest.mark.parametrize("header", ["slide_id,label", "patient_id,label"])
def test_normal_tissue_takes_the_label_of_its_own_row(tmp_path, header):
    table = csv_of(header, [*SUBTYPES, ("TCGA-05-0001-11A", "normal")])
    cohort = cohort_from(tmp_path, [f"{name}.svs" for name in TISSUES], table)
    assert cohort.slides["label"].tolist() == ["LUAD", "normal", "LUSC", None]

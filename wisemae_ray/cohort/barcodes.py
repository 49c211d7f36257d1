"""TCGA barcodes, such as TCGA-A2-A0T2-01Z-00-DX1: site A2, patient TCGA-A2-A0T2."""

import re

_PATIENT = re.compile(r"TCGA-[0-9A-Z]{2}-[0-9A-Z]{4}(?![0-9A-Z])", re.IGNORECASE)


def barcode_patient(name: str) -> str | None:
    found = _PATIENT.search(name)
    return found[0].upper() if found else None


def barcode_site(name: str) -> str | None:
    patient = barcode_patient(name)
    return patient.split("-")[1] if patient else None


def patient_of(slide_id: str) -> str:
    """Name the patient of a slide that no table describes."""
    return barcode_patient(slide_id) or slide_id

"""Coded concepts for the structured report."""

from highdicom.sr import CodedConcept
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

PRIVATE_SCHEME = "99COVIDSEV"  # for concepts that have no standard code
ML = CodedConcept("ml", "UCUM", "milliliter")
PERCENT, HU = codes.UCUM.Percent, codes.UCUM.HounsfieldUnit
SCORE = CodedConcept("{score}", "UCUM", "score")
SEVERITY = CodedConcept("246112005", "SCT", "Severity")
_LATERALITY_CODES = {"right": codes.SCT.Right, "left": codes.SCT.Left, "both": codes.SCT.Bilateral}
_SITE_CODES = {
    "": codes.SCT.Lung,
    "upper_lobe": codes.SCT.UpperLobeOfLung,
    "middle_lobe": codes.SCT.MiddleLobeOfRightLung,
    "lower_lobe": codes.SCT.LowerLobeOfLung,
    "upper_third": codes.SCT.UpperZoneOfLung,
    "middle_third": codes.SCT.MiddleZoneOfLung,
    "lower_third": codes.SCT.LowerZoneOfLung,
    "effusion": codes.SCT.Pleura,
}


def create_concept(value: str, meaning: str) -> CodedConcept:
    """Create a concept in `PRIVATE_SCHEME` from its code `value` and code `meaning`."""
    return CodedConcept(value, PRIVATE_SCHEME, meaning)


def get_site(region_key: str) -> tuple[Code, Code]:
    """Return the site and laterality codes for `region_key`, such as "left_upper_lobe"."""
    side, _, site = region_key.partition("_")
    return _SITE_CODES[site], _LATERALITY_CODES[side]

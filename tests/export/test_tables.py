"""The headings and cells of the region table."""

import pytest
from export.factories import make_box_chest, make_known_result, replace_masks

from napari_covid_severity import measure_regions
from napari_covid_severity.export.text.tables import NO_VALUE, build_region_rows, format_table
from napari_covid_severity.measurement.regions import REGION_NAMES


@pytest.fixture(scope="module")
def rows():
    result = make_known_result(make_box_chest())
    lesions = result.lesions * (result.lungs == 1)
    lesions[10, 15, 40] = 1  # 0.02% of the left lung
    return build_region_rows(measure_regions(replace_masks(result, result.lungs, lesions)))


def test_percent_headings_name_denominator(rows):
    expected = [f"{name}\n% of lung" for name in ("Involved", "Ground glass", "Consolidation")]
    assert [heading for heading in rows[0] if "%" in heading] == expected


def test_plain_text_has_unit_line(rows):
    assert format_table(rows).splitlines()[1].count("% of lung") == 3


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("right", ["12.5", "8.3", "4.2"]),
        ("left", ["<0.1", "<0.1", "0.0", "<1"]),
        ("left_lower_third", ["0.0", "0.0", "0.0", "0", "500", NO_VALUE]),
    ],
    ids=["typical", "rounds to zero", "zero"],
)
def test_cell_formatting(rows, key, expected):
    cells_by_name = {name: cells for name, *cells in rows}
    assert cells_by_name[REGION_NAMES[key]][: len(expected)] == expected


def test_unknown_spacing_omits_volume_columns():
    regions = measure_regions(make_known_result(make_box_chest(spacing_known=False)))
    assert "mL" not in str(build_region_rows(regions))

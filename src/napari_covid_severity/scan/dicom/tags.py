"""Lenient access to DICOM element values, from their raw bytes.

Real files often contain non-conformant UIDs and numbers. Bypassing pydicom's conversion is faster,
and emits no warning that contains a value.
"""

import math
from functools import lru_cache
from typing import Any

from pydicom import Dataset
from pydicom.datadict import keyword_dict
from pydicom.dataelem import RawDataElement, convert_raw_data_element


def get_string(dataset: Dataset, keyword: str) -> str:
    """Return the code, UID or number `keyword` of `dataset`, with backslashes; "" if absent."""
    element = dataset.get_item(keyword_dict[keyword])
    if element is None or (value := element.value) is None:
        return ""
    return (value.decode("latin-1") if isinstance(value, bytes) else str(value)).strip(" \0")


def get_value(dataset: Dataset, keyword: str) -> Any:
    """Return `keyword` of `dataset` as pydicom converts it, cached across identical elements."""
    element = dataset.get_item(keyword_dict[keyword])
    if not isinstance(element, RawDataElement):
        return None if element is None else element.value
    encoding = dataset.original_character_set
    encodings = [encoding] if isinstance(encoding, str) else encoding
    return _convert_element(element._replace(value_tell=0), *encodings)


@lru_cache(maxsize=64)
def _convert_element(element: RawDataElement, *encodings: str) -> Any:
    return convert_raw_data_element(element, encoding=list(encodings)).value


def get_text(dataset: Dataset, keyword: str) -> str:
    """Return the free text `keyword` of `dataset`, decoded with its character set, on one line."""
    text = str(get_value(dataset, keyword) or "")
    return "".join(character if character.isprintable() else " " for character in text).strip()


def get_floats(dataset: Dataset, keyword: str, count: int) -> tuple[float, ...] | None:
    """Return the decimal strings `keyword` of `dataset`, or None if absent.

    Raises:
        ValueError: Unless there are exactly `count` finite numbers.
    """
    if not (text := get_string(dataset, keyword)).strip("\\ "):
        return None
    # Some exporters write a locale's decimal comma.
    values = tuple(float(token) for token in text.replace(",", ".").split("\\"))
    if len(values) != count or not all(map(math.isfinite, values)):
        raise ValueError(f"{keyword} has {len(values)} values; expected {count} finite numbers.")
    return values


def get_int(dataset: Dataset, keyword: str) -> int:
    """Return the integer string `keyword` of `dataset`, or 0 if it is absent or invalid."""
    try:
        return int(get_string(dataset, keyword))
    except ValueError:
        return 0


def get_first_item(dataset: Dataset, keyword: str) -> Dataset | None:
    """Return the first item of the sequence `keyword` of `dataset`, or None if it has none."""
    element = dataset.get(keyword_dict[keyword]) if len(dataset) else None
    return element.value[0] if element is not None and element.value else None

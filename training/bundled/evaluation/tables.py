"""Format the model card's tables."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from napari_covid_severity.training import metrics
from napari_covid_severity.training.tables import format_markdown_table


def format_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return `rows` under `headings` as a Markdown section named `title`."""
    return f"### {title}\n\n{format_markdown_table(headings, rows).rstrip()}"


def format_mean(values: ArrayLike, patients: ArrayLike, format_spec: str) -> str:
    """Format the mean of `values` with `format_spec`, and its bootstrap interval over `patients`.

    NaN values are omitted.
    """
    if np.isnan(np.asarray(values, float)).all():
        return "n/a"
    return format(metrics.bootstrap_score(np.nanmean, patients, values), format_spec)

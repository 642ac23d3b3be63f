"""Compare a new model with its starting model, on the same test patients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .metrics import Estimate, bootstrap_scores
from .reports import BOOTSTRAP_RESAMPLES, write_report
from .tables import format_markdown_table

_MIN_PATIENT_COUNT = 5  # with fewer, the bootstrap interval is far too narrow


@dataclass(frozen=True)
class Comparison:
    """Scores of two models, where higher is better. The first score decides the verdict.

    The field names are the keys of comparison.json.
    """

    subject: str
    patients: int
    before: dict[str, float]
    after: dict[str, float]
    gains: dict[str, Estimate]
    note: str

    @classmethod
    def from_predictions(
        cls,
        subject: str,
        compute_scores: Callable[[NDArray], dict[str, float]],
        patients: ArrayLike,
        before: NDArray,
        after: NDArray,
        note: str,
    ) -> "Comparison":
        """Score both models, with a paired bootstrap of the difference.

        Args:
            subject: What is compared, such as "slice grades".
            compute_scores: Maps rows of `before` or `after` to named scores.
            patients: Patient of each row.
            before: The starting model's rows.
            after: The new model's rows.
            note: Sentence that follows the verdict in the report.
        """

        def compute_gains(old_rows: NDArray, new_rows: NDArray) -> dict[str, float]:
            baseline = compute_scores(old_rows)
            scores = compute_scores(new_rows)
            return {name: score - baseline[name] for name, score in scores.items()}

        gains = bootstrap_scores(
            compute_gains, patients, before, after, resample_count=BOOTSTRAP_RESAMPLES
        )
        patient_count = len(np.unique(patients))
        return cls(
            subject, patient_count, compute_scores(before), compute_scores(after), gains, note
        )

    @property
    def verdict(self) -> str:
        gain = next(iter(self.gains.values()))
        if not gain.value > 0:
            return "no better than the starting model"
        if self.patients < _MIN_PATIENT_COUNT or not gain.low > 0:
            return "not shown to be better: it scores higher, but that may be chance"
        return "better than the starting model"

    def to_markdown(self) -> str:
        """Return the verdict and the table of scores."""
        rows = [
            [name, self.before[name], self.after[name], gain] for name, gain in self.gains.items()
        ]
        headings = ["Score", "Starting model", "New model", "Gain (95% interval over patients)"]
        return (
            f"**On {self.subject}, the new model is {self.verdict}.** Test patients: "
            f"{self.patients}. {self.note}\n\n{format_markdown_table(headings, rows)}"
        )

    def to_dict(self) -> dict[str, object]:
        """Return the entry of comparison.json."""
        gains = {name: gain._asdict() for name, gain in self.gains.items()}
        return vars(self) | {"gains": gains, "verdict": self.verdict}


def write_comparisons(directory: Path, comparisons: Sequence[Comparison]) -> str:
    """Write `comparisons` as Markdown and JSON in `directory`, and return the Markdown."""
    text = "\n".join(comparison.to_markdown() for comparison in comparisons)
    record = {comparison.subject: comparison.to_dict() for comparison in comparisons}
    write_report(directory, "comparison", text, record)
    return text

"""Tables and plots of classification performance."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.calibration import calibration_curve
from sklearn.metrics import ConfusionMatrixDisplay, roc_curve

from . import metrics
from .metrics import Estimate
from .tables import format_markdown_table

_PAPER_SCORES = ("accuracy", "sensitivity", "specificity", "precision", "f1", "mcc")
SUMMARY_SCORES = (*(f"macro {name}" for name in _PAPER_SCORES), "plain accuracy", "quadratic kappa")
BOOTSTRAP_RESAMPLES = 500


def compute_summary_scores(truth: NDArray, predicted: NDArray) -> dict[str, float]:
    """Return the accuracy and the quadratic kappa of `predicted` against `truth`."""
    return {
        "plain accuracy": float(np.mean(truth == predicted)),
        "quadratic kappa": metrics.compute_kappa(truth, predicted),
    }


@dataclass(frozen=True, eq=False)
class ClassificationReport:
    """Predictions on held-out slices.

    Attributes:
        classes: Class names.
        patients: Patient of each slice.
        truth: Each slice's true index into `classes`.
        predicted: Each slice's predicted index.
        probabilities: Array of shape (slice_count, class_count), if the classifier gives one.
    """

    classes: Sequence[str]
    patients: NDArray
    truth: NDArray
    predicted: NDArray
    probabilities: NDArray | None = None

    @cached_property
    def matrix(self) -> NDArray:
        return metrics.compute_confusion_matrix(self.truth, self.predicted, len(self.classes))

    @cached_property
    def per_class(self) -> dict[str, NDArray]:
        scores = metrics.compute_one_vs_rest_scores(self.truth, self.predicted, len(self.classes))
        if self.probabilities is not None:
            scores["auc"] = metrics.compute_auc(self.truth, self.probabilities)
        return scores

    @cached_property
    def overall(self) -> dict[str, Estimate]:
        def compute_scores(rows: NDArray) -> dict[str, float]:
            truth, predicted = self.truth[rows], self.predicted[rows]
            per_class = metrics.compute_one_vs_rest_scores(truth, predicted, len(self.classes))
            scores = {
                f"macro {name}": metrics.compute_macro_average(values)
                for name, values in per_class.items()
            }
            scores |= compute_summary_scores(truth, predicted)
            scores["plain kappa"] = metrics.compute_kappa(truth, predicted, quadratic=False)
            if (probabilities := self.probabilities) is not None:
                scores["macro auc"] = metrics.compute_macro_average(
                    metrics.compute_auc(truth, probabilities[rows])
                )
                scores["calibration error"] = metrics.compute_calibration_error(
                    truth, probabilities[rows]
                )
            return scores

        return metrics.bootstrap_scores(
            compute_scores,
            self.patients,
            range(len(self.truth)),
            resample_count=BOOTSTRAP_RESAMPLES,
        )

    def to_markdown(self) -> str:
        """Return the overall scores, the per-class scores and the confusion matrix."""
        by_class = zip(self.classes, *self.per_class.values(), strict=True)
        counts = [[name, *row] for name, row in zip(self.classes, self.matrix, strict=True)]
        return "\n".join(
            [
                f"{len(self.truth)} slices of {len(set(self.patients))} patients. Macro scores are "
                "means of one-against-rest scores.\n",
                format_markdown_table(
                    ["Score", "Value (95% interval over patients)"], self.overall.items()
                ),
                format_markdown_table(["Class", *self.per_class], by_class),
                format_markdown_table(["True, by predicted", *self.classes], counts),
            ]
        )

    def write(self, directory: Path) -> None:
        """Write report.md, report.json and report.png in `directory`."""
        record = {
            "classes": list(self.classes),
            "confusion": self.matrix.tolist(),
            "overall": {name: score._asdict() for name, score in self.overall.items()},
            "per_class": {name: scores.tolist() for name, scores in self.per_class.items()},
        }
        write_report(directory, "report", self.to_markdown(), record)
        self._plot_figure().savefig(directory / "report.png")

    def _plot_figure(self) -> Figure:
        panel_count = 1 if self.probabilities is None else 3
        figure = Figure((4.5 * panel_count, 4.2), layout="constrained")
        ConfusionMatrixDisplay(self.matrix, display_labels=self.classes).plot(
            ax=figure.add_subplot(1, panel_count, 1), cmap="Blues", colorbar=False
        )
        if self.probabilities is None:
            return figure
        roc = figure.add_subplot(1, 3, 2, xlabel="1 - specificity", ylabel="Sensitivity")
        for n in np.flatnonzero(~np.isnan(self.per_class["auc"])).tolist():
            false_positive_rates, true_positive_rates, _ = roc_curve(
                self.truth == n, self.probabilities[:, n]
            )
            roc.plot(false_positive_rates, true_positive_rates, label=self.classes[n])
        roc.plot((0, 1), (0, 1), ":k", label="chance")
        roc.legend()
        calibration = figure.add_subplot(1, 3, 3, xlabel="Confidence", ylabel="Accuracy")
        accuracy, confidence = calibration_curve(
            self.predicted == self.truth,
            self.probabilities.max(axis=1),
            pos_label=True,
            n_bins=metrics.CONFIDENCE_BINS,
        )
        calibration.plot(confidence, accuracy, "o-")
        calibration.plot((0, 1), (0, 1), ":k")
        return figure


def write_report(directory: Path, name: str, text: str, record: object) -> None:
    """Write `text` to `name`.md and `record` to `name`.json in `directory`. NaN becomes null."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / f"{name}.md").write_text(text, "utf-8")
    finite_record = json.loads(json.dumps(record), parse_constant=lambda _: None)
    (directory / f"{name}.json").write_text(json.dumps(finite_record, indent=2) + "\n")

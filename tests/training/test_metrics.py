import numpy as np
import pytest
from sklearn import metrics as reference

from napari_covid_severity.training import metrics
from napari_covid_severity.training.comparison import Comparison


@pytest.fixture(scope="module")
def predictions():
    rng = np.random.default_rng(0)
    truth = rng.integers(4, size=300)
    probabilities = rng.dirichlet(np.ones(4), 300) + 0.3 * np.eye(4)[truth]
    probabilities = probabilities.round(1)  # creates ties, which must share a rank
    return truth, probabilities.argmax(axis=1), probabilities


def test_class_scores_match_scikit_learn(predictions):
    truth, predicted, probabilities = predictions
    scores = metrics.compute_one_vs_rest_scores(truth, predicted, 4)
    for n in range(4):
        actual, is_predicted = truth == n, predicted == n
        assert {name: values[n] for name, values in scores.items()} == pytest.approx(
            {
                "accuracy": reference.accuracy_score(actual, is_predicted),
                "sensitivity": reference.recall_score(actual, is_predicted),
                "specificity": reference.recall_score(~actual, ~is_predicted),
                "precision": reference.precision_score(actual, is_predicted),
                "f1": reference.f1_score(actual, is_predicted),
                "mcc": reference.matthews_corrcoef(actual, is_predicted),
            }
        )
        area = reference.roc_auc_score(actual, probabilities[:, n])
        assert metrics.compute_auc(truth, probabilities)[n] == pytest.approx(area)


@pytest.mark.parametrize("weights", ["quadratic", None])
def test_kappa_matches_scikit_learn(predictions, weights):
    truth, predicted, _ = predictions
    actual = metrics.compute_kappa(truth, predicted, quadratic=bool(weights))
    assert actual == pytest.approx(reference.cohen_kappa_score(truth, predicted, weights=weights))


def test_precision_of_missing_classes():
    """Class 1 is never predicted, and class 2 is absent from the truth."""
    scores = metrics.compute_one_vs_rest_scores(np.array([0, 0, 1, 1]), np.zeros(4, int), 3)
    np.testing.assert_equal(scores["precision"], [0.5, 0, np.nan])


def test_macro_average_ignores_nan():
    assert metrics.compute_macro_average(np.array([0.5, 0, np.nan])) == 0.25


def test_calibration_error_weights_bins_by_size():
    probabilities = np.array([[0.95, 0.05]] * 3 + [[0.45, 0.55]])
    expected = 0.75 * (0.95 - 2 / 3) + 0.25 * 0.45
    assert metrics.compute_calibration_error([0, 0, 1, 1], probabilities) == pytest.approx(expected)


def test_dice_binarises_labels():
    dice = metrics.compute_dice(np.array([1, 2, 0, 0]), np.array([0, 1, 1, 1]))
    assert dice == pytest.approx(0.4)


def test_dice_of_empty_masks():
    assert np.isnan(metrics.compute_dice(np.zeros(3), np.zeros(3)))


def test_bootstrap_resamples_patients():
    patients, is_correct = np.arange(10), np.arange(10) % 2
    estimate = metrics.bootstrap_score(np.mean, patients, is_correct)
    assert estimate.low < estimate.value == 0.5 < estimate.high
    assert metrics.bootstrap_score(np.mean, patients.repeat(50), is_correct.repeat(50)) == estimate
    assert np.isnan(metrics.bootstrap_score(np.mean, np.zeros(10), is_correct).low)


@pytest.mark.parametrize(
    ("gains", "verdict"),
    [
        ([0] * 8, "no better"),
        ([-1] * 4 + [1] * 3, "no better"),
        ([-1] * 3 + [1] * 4, "not shown to be better"),
        ([1] * 2, "not shown to be better"),
        ([0] + [1] * 7, "better than"),
    ],
)
def test_comparison_verdict(gains, verdict):
    before = np.arange(len(gains)) * 10.0  # patients differ far more than the models do
    comparison = Comparison.from_predictions(
        "it", lambda rows: {"score": rows.mean()}, range(len(gains)), before, before + gains, ""
    )
    assert f"the new model is {verdict}" in comparison.to_markdown()

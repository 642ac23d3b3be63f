from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_covid_severity.classification.grades import GRADES
from napari_covid_severity.classification.heatmaps import compute_peak_intensities
from napari_covid_severity.classification.prototypes import Example, Prototypes
from napari_covid_severity.model.embedding import DIMENSIONS, percent_to_extent
from napari_covid_severity.model.loading import Settings, load_model

# A model with a learned 1-D embedding, in which grade n is at coordinate n.
FORMAT_1 = SimpleNamespace(
    settings=Settings("line", GRADES, 0.3, 1, 0.5, format_version=1),
    labels=[grade for grade in GRADES for _ in range(15)],
    embeddings=np.repeat(np.arange(5.0), 15)[:, None],
)
PERCENTS = np.linspace(0, 100, 401)


def make_prototypes(*added, model=FORMAT_1, bundled=True, scan=""):
    """Build prototypes from user examples given as (grade index, first coordinate)."""
    examples = [
        Example(f"user-{n}", GRADES[grade], scan=scan) for n, (grade, _) in enumerate(added)
    ]
    embeddings = np.zeros((len(added), model.embeddings.shape[1]))
    embeddings[:, 0] = [coordinate for _, coordinate in added]
    if bundled:
        examples = [*Prototypes.from_model(model).examples, *examples]
        embeddings = np.vstack([model.embeddings, embeddings])
    return Prototypes(model, GRADES, examples, embeddings)


def make_percent_prototypes(*added, **options):
    """Build the bundled model's prototypes from examples given as (grade index, percent)."""
    examples = ((grade, percent_to_extent(percent)) for grade, percent in added)
    return make_prototypes(*examples, model=load_model(), **options)


def make_reader_prototypes(*ranges):
    """Build prototypes from five examples in each grade's percent range."""
    return make_percent_prototypes(
        *((grade, p) for grade, bounds in enumerate(ranges) for p in np.linspace(*bounds, 5))
    )


def classify_percents(prototypes):
    embeddings = np.outer(percent_to_extent(PERCENTS), np.eye(len(DIMENSIONS))[0])
    return prototypes.compute_distances(embeddings).argmin(1)


def find_thresholds(prototypes):
    return PERCENTS[np.searchsorted(classify_percents(prototypes), (1, 2, 3, 4))]


@pytest.fixture(scope="module")
def bundled_thresholds():
    return find_thresholds(make_percent_prototypes())


def test_bundled_thresholds_match_scale(bundled_thresholds):
    np.testing.assert_allclose(bundled_thresholds, (0.5, 25, 50, 75), atol=0.5)


def test_strict_reader_moves_thresholds():
    prototypes = make_reader_prototypes((0, 0), (2, 9), (11, 24), (26, 48), (52, 90))
    np.testing.assert_allclose(find_thresholds(prototypes)[1:], (10, 25, 50), atol=4)


def test_narrow_grade_keeps_disease_above_ct0():
    prototypes = make_percent_prototypes(*((2, percent) for percent in np.linspace(8, 24, 20)))
    assert classify_percents(prototypes)[PERCENTS > 2].min() > 0


def test_agreeing_reader_preserves_thresholds(bundled_thresholds):
    prototypes = make_reader_prototypes((0, 0), (2, 9), (28, 35), (55, 72), (78, 90))
    np.testing.assert_allclose(find_thresholds(prototypes), bundled_thresholds, atol=2)


def test_slices_of_one_scan_are_downweighted():
    single, same_scan, independent = (
        find_thresholds(make_percent_prototypes(*[(2, 18)] * count, scan=scan))[1]
        for count, scan in ((1, "a"), (8, "a"), (8, ""))
    )
    assert 24.5 > single > same_scan > independent
    assert single - same_scan < same_scan - independent


def test_implausible_labels_are_excluded(bundled_thresholds):
    prototypes = make_percent_prototypes(*[(2, 1)] * 5, (2, 40), (0, 28))
    assert set(prototypes.set_aside) == {f"user-{n}" for n in (0, 1, 2, 3, 4, 6)}
    assert "28% involved" in prototypes.set_aside["user-6"]
    np.testing.assert_allclose(find_thresholds(prototypes), bundled_thresholds, atol=1)


@given(st.lists(st.tuples(st.integers(0, 4), st.floats(0, 100)), max_size=12), st.booleans())
def test_grade_is_monotonic_in_percent(added, bundled):
    prototypes = make_percent_prototypes(*added, bundled=bundled)
    assert (np.diff(classify_percents(prototypes)) >= 0).all()
    assert (np.diff(prototypes.centres[prototypes.has_examples, 0]) >= 0).all()


def test_learned_embedding_preserves_order():
    prototypes = make_prototypes(*[(2, 0.1)] * 5)
    assert (np.diff(prototypes.centres[:, 0]) > 0).all()
    assert "CT-2 would mean less disease than CT-1" in next(iter(prototypes.set_aside.values()))


@pytest.mark.parametrize("dimension", ["density", "depth", "early texture 3"])
def test_metric_finds_discriminative_dimension(dimension):
    random, labels = np.random.default_rng(0), np.arange(410) % 2
    embeddings = random.normal(0, 0.6, (410, len(DIMENSIONS)))
    embeddings[:, 0] = random.uniform(0.7, 4.5, 410)
    embeddings[:, DIMENSIONS.index(dimension)] += 2.5 * labels
    examples = [Example(str(index), "ab"[labels[index]]) for index in range(10)]
    prototypes = Prototypes(load_model(), ("a", "b"), examples, embeddings[:10])
    distances = prototypes.compute_distances(embeddings[10:])
    assert np.mean(distances.argmin(axis=1) == labels[10:]) > 0.9
    assert compute_peak_intensities(prototypes, distances, labels[10:]).all()  # no healthy class


def test_corrections_have_more_weight():
    assert make_prototypes(*[(2, 2.4)] * 5).centres[2, 0] == pytest.approx(2.16, abs=0.01)
    assert make_prototypes(*[(2, 1.0)] * 5).centres[2, 0] == pytest.approx(1.2, abs=0.1)


def test_label_error_has_little_weight():
    assert 0 < make_prototypes((0, 4.0)).centres[0, 0] < 0.15
    assert make_prototypes(*[(0, 0.0)] * 4, (0, 4.0)).centres[0, 0] < 0.1


def test_label_error_is_flagged():
    prototypes = make_prototypes(*[(0, 0.0)] * 4, (0, 4.0))
    assert prototypes.suspected_label_errors == {"user-4": "CT-4"}
    assert prototypes.agreement == pytest.approx(79 / 80)


def test_leave_one_out_refits_means():
    prototypes = make_prototypes((0, 0.0), (0, 0.0), (1, 0.4), (1, 1.0), bundled=False)
    assert prototypes.leave_one_out_labels == ["CT-0", "CT-0", "CT-0", "CT-1"]


def test_leave_one_out_refits_thresholds():
    prototypes = make_percent_prototypes((2, 24.5))
    assert find_thresholds(prototypes)[1] <= 24.5
    assert prototypes.leave_one_out_labels[-1] == "CT-1"


def test_single_example_has_no_agreement():
    assert make_prototypes((0, 0.0), bundled=False).agreement is None


def test_hash_ignores_example_order():
    prototypes = make_prototypes((1, 1.0), (2, 2.0))
    reordered = Prototypes(FORMAT_1, GRADES, prototypes.examples[::-1], prototypes.embeddings[::-1])
    assert prototypes.hash == reordered.hash


def test_hash_depends_on_labels():
    assert make_prototypes((1, 1.0), (2, 2.0)).hash != make_prototypes((1, 1.0), (3, 2.0)).hash


@given(st.lists(st.tuples(st.integers(0, 4), st.floats(-50, 50)), max_size=6), st.floats(-500, 500))
def test_empty_class_has_zero_probability(added, coordinate):
    prototypes = make_prototypes(*added, bundled=False)
    distances = prototypes.compute_distances(np.array([[coordinate]]))
    (probabilities,) = prototypes.compute_probabilities(distances)
    assert probabilities.sum() == pytest.approx(1 if added else 0)
    assert set(np.flatnonzero(probabilities)) <= {grade for grade, _ in added}

import io
import json
from argparse import Namespace
from contextlib import redirect_stdout
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from napari_covid_severity import ModelError, Reading, Scan, SupportSet, analyse, read_scan
from napari_covid_severity.classification.prototypes import Example, Prototypes
from napari_covid_severity.model.embedding import DIMENSIONS
from napari_covid_severity.model.loading import load_model
from napari_covid_severity.model.preprocessing import apply_lung_window
from napari_covid_severity.staging.pipeline import Stager
from napari_covid_severity.training.data.slices import Examples
from napari_covid_severity.training.fine_tune.textures import TextureHeadDelta
from napari_covid_severity.training.mcs_net.pair_training import Task, TrialConfig, train_on_pairs
from napari_covid_severity.training.metrics import compute_dice

pytestmark = pytest.mark.slow
FOLD_3 = ["--lung-window", "--test", "fold=3"]
CORRECTED_INDICES = [7, 8, 9, 10, 11]
STRIPE_CLASSES = ["horizontal", "vertical"]


def read_comparison(model_directory, subject):
    return json.loads((model_directory / "comparison.json").read_text())[subject]


@pytest.fixture(scope="module")
def lenient_site(train, slice_table, tmp_path_factory):
    """A table that labels CT-2 as CT-1 and CT-4 as CT-2, and the model fitted to it."""
    table, model = slice_table.with_name("lenient.csv"), tmp_path_factory.mktemp("lenient")
    table.write_text(slice_table.read_text().replace("CT-2", "CT-1").replace("CT-4", "CT-2"))
    classes = ["--classes", "CT-0", "CT-1", "CT-2"]
    assert train("fine-tune", table, *FOLD_3, *classes, "--out", model) == 0
    return SimpleNamespace(table=table, model=model)


def test_thresholds_improve_accuracy(lenient_site):
    comparison = read_comparison(lenient_site.model, "slice grades")
    assert comparison["before"]["plain accuracy"] < comparison["after"]["plain accuracy"] > 0.85
    assert comparison["verdict"] in (lenient_site.model / "README.md").read_text()


def test_thresholds_change_only_grades(lenient_site):
    scan = read_scan(lenient_site.table.with_name("11_9.png"), lung_window=True)
    before, after = analyse(scan), analyse(scan, SupportSet(), model=lenient_site.model)
    assert (before.slices[0].grade, after.slices[0].grade) == ("CT-2", "CT-1")
    assert np.array_equal(before.lesions, after.lesions)


def test_evaluate_reproduces_report(lenient_site, train, tmp_path):
    table, model = lenient_site.table, lenient_site.model
    assert train("evaluate", table, *FOLD_3, "--model", model, "--out", tmp_path) == 0
    assert (tmp_path / "report.json").read_text() == (model / "report.json").read_text()


def test_no_improvement_is_reported(train, slice_table, tmp_path, capsys):
    options = [slice_table, *FOLD_3, "--out", tmp_path]
    assert train("fine-tune", *options) == 1  # a failed run must not block its output directory
    assert "no slice of CT-3" in capsys.readouterr().err
    assert train("fine-tune", *options, "--classes", "CT-0", "CT-4") == 0
    assert "the new model is no better than the starting model" in capsys.readouterr().out


@pytest.fixture(scope="module")
def stripe_model(train, chest, tmp_path_factory):
    """A model of two classes whose lesions differ only in the direction of their stripes."""
    directory, lines = tmp_path_factory.mktemp("stripes"), ["image,patient,fold,class"]
    for patient in range(8, 12):
        hu, _, lesions = chest(0.38, patient)
        stripes = np.indices(hu.shape[1:]) % 4 // 2 * 240 - 120
        for name, stripe in zip(STRIPE_CLASSES, stripes, strict=True):
            for index in range(7, 11):
                grey = apply_lung_window(hu[index] + lesions[index] * stripe).astype(np.uint8)
                Image.fromarray(grey).save(directory / f"{patient}{name}{index}.png")
                lines.append(f"{patient}{name}{index}.png,{patient},{patient % 4},{name}")
    (table := directory / "labels.csv").write_text("\n".join(lines))
    options = ["--classes", *STRIPE_CLASSES, "--validation-share", 0, "--epochs", 25]
    assert train("fine-tune", table, *FOLD_3, *options, "--out", directory / "model") == 0
    return directory / "model"


def test_custom_class_accuracy(stripe_model):
    assert read_comparison(stripe_model, "slice grades")["after"]["plain accuracy"] > 0.85


@pytest.mark.parametrize("name", STRIPE_CLASSES)
def test_custom_class_grades_unseen_slice(stripe_model, name):
    scan = read_scan(stripe_model.with_name(f"11{name}9.png"), lung_window=True)
    assert analyse(scan, SupportSet(), model=stripe_model).slices[0].grade == name


def test_texture_head_is_updated_in_every_file(stripe_model):
    """The stored examples, the int8 network and the float weights must all have the new head."""
    scan = read_scan(stripe_model.with_name("8horizontal9.png"), lung_window=True)
    model = load_model(stripe_model)
    before, after = analyse(scan), analyse(scan, model=model)
    assert np.array_equal(before.lesions, after.lesions)
    embedding = after.predictions.embeddings[0]
    change = embedding - before.predictions.embeddings[0]
    tolerance = np.linalg.norm(change) / 2
    assert np.flatnonzero(change).tolist() == [DIMENSIONS.index("solid") + n for n in range(4)]
    assert np.linalg.norm(model.embeddings - embedding, axis=1).min() < tolerance
    float_before, float_after = (
        analyse(scan, model=directory, device="cpu-float").predictions.embeddings
        for directory in (None, stripe_model)
    )
    assert np.linalg.norm(float_after - float_before - change) < tolerance


def test_texture_head_learns_unused_inputs(tmp_path):
    def generate_examples(seed):
        labels, rows = np.arange(80) % 2, np.random.default_rng(seed).normal(size=(80, 76))
        rows[:, 11:15] = rows[:, 27:31]  # the head passes four of its inputs through,
        rows[:, 40:44] += 2 * labels[:, None]  # and four others separate the classes
        rows[:, -1] = 1
        return Examples(rows.astype(np.float32), labels, np.arange(80).astype(str))

    def compute_accuracy():
        support, queries = map(delta.embed_examples, (task.train, generate_examples(1)))
        labels = [task.classes[label] for label in support.labels]
        examples = [Example(str(n), label, "bundled") for n, label in enumerate(labels)]
        prototypes = Prototypes(load_model(), task.classes, examples, support.inputs)
        predicted = prototypes.compute_distances(queries.inputs).argmin(axis=1)
        return np.mean(predicted == queries.labels)

    task = Task(("one", "other"), generate_examples(0), None, None)
    delta = TextureHeadDelta(task.train)
    assert compute_accuracy() < 0.7
    options = Namespace(epochs=50, patience=5, learning_rate=1e-3)
    train_on_pairs(delta, task, TrialConfig(50, 5, 2, 0), options, tmp_path)
    assert compute_accuracy() > 0.85


def test_format_1_model_learns_support_set(format_1_model, train, chest, tmp_path):
    """The base model embeds mild disease nearer to none than to severe; this site does not."""
    support = SupportSet.create(tmp_path / "site.sqlite", ["clear", "involved"])
    for fraction, seed in ((0, 0), (0, 1), (0, 2), (0.12, 4), (0.85, 12), (0.85, 13)):
        for plane in chest(fraction, seed)[0][8:10]:
            support.add(plane, "involved" if fraction else "clear")
    tuned, options = tmp_path / "tuned", ["--classes", *support.classes, "--base", format_1_model]
    options += ["--epochs", 8, "--learning-rate", 4e-2]
    assert train("fine-tune", support.path, *options, "--out", tuned) == 0
    assert "untested" in (tuned / "README.md").read_text()
    affine = np.array([[0, 0, -3, 0], [0, -3, 0, 0], [-15, 0, 0, 0], [0, 0, 0, 1]])
    for name, fraction, seed in (("clear", 0, 3), ("involved", 0.12, 5)):
        scan = Scan(chest(fraction, seed)[0][9:10], affine)
        assert analyse(scan, model=tuned).slices[0].grade == name
    before, after = (
        analyse(scan, model=model, device="cpu-float") for model in (format_1_model, tuned)
    )
    assert before.lesions.any()
    assert np.array_equal(before.lesions, after.lesions)


@pytest.fixture(scope="module")
def corrected_site(chest, save_volume, tmp_path_factory):
    """Scans with a round mass that the model segments as lesion, and readings that remove it."""
    directory, lines, masses = tmp_path_factory.mktemp("site"), ["scan,patient,reading"], {}
    for patient, centre in zip(range(4, 8), ((56, 36), (66, 38), (60, 40), (62, 37)), strict=True):
        hu, lungs, _ = chest(0.12, patient)
        index, row, column = np.indices(hu.shape)
        mass = np.hypot(row - centre[0], column - centre[1]) < 9
        masses[patient] = mass = mass & np.isin(index, CORRECTED_INDICES) & (lungs > 0)
        scan = read_scan(save_volume(directory / f"{patient}.nii", np.where(mass, 30, hu)))
        result = analyse(scan)
        masks = {
            n: (result.lungs[n] | lungs[n] * mass[n], result.lesions[n] * ~mass[n])
            for n in CORRECTED_INDICES
        }
        Reading(scan, directory / f"{patient}.reading").correct(masks)
        lines.append(f"{patient}.nii,{patient},{patient}.reading")
    (directory / "scans.csv").write_text("\n".join(lines))
    return SimpleNamespace(directory=directory, masses=masses)


@pytest.fixture(scope="module")
def corrected_run(corrected_site, train):
    """A run on the corrections. Patient 4's reading is where the viewer saves it."""
    directory = corrected_site.directory
    scan, table, model = read_scan(directory / "4.nii"), directory / "some.csv", directory / "model"
    table.write_text((directory / "scans.csv").read_text().replace("4.reading", ""))
    command = ["fine-tune", table, "--use-readings", "--test", "patient=7", "--steps", 160]
    command += ["--out", model]
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as output:
        patch.setenv("COVID_SEVERITY_HOME", str(directory / "home"))
        Reading(scan).take_in(Reading(scan, directory / "4.reading"))
        assert train(*command) == 0
    return SimpleNamespace(command=command, model=model, output=output.getvalue(), scan=scan)


def test_training_finds_all_readings(corrected_run):
    assert "15 corrected slices of 3 scans" in corrected_run.output


def test_corrections_generalise_to_test_patient(corrected_site, corrected_run):
    scan, mass = read_scan(corrected_site.directory / "7.nii"), corrected_site.masses[7]
    before, after = analyse(scan), analyse(scan, model=corrected_run.model)
    assert before.lesions[mass].mean() > 0.6
    assert after.lesions[mass].mean() < 0.2
    assert (after.lungs[mass] > 0).mean() > 0.8


def test_mask_comparison_reports_gain(corrected_run):
    comparison = read_comparison(corrected_run.model, "corrected masks")
    name = "agreement with the readers"
    assert comparison["after"][name] > comparison["before"][name]


def test_corrections_preserve_severe_disease(corrected_run, sample, graded):
    result = analyse(sample, model=corrected_run.model)  # more severe than any training scan
    assert compute_dice(result.lesions, graded.lesions) > 0.85
    assert compute_dice(result.lungs, graded.lungs) > 0.97
    assert result.grade == graded.grade


def test_stager_rejects_corrected_model(corrected_run):
    with pytest.raises(ModelError, match="not made for the masks"):
        Stager(corrected_run.model)


def test_resume_rejects_changed_reading(corrected_site, corrected_run, train, capsys):
    scan = corrected_run.scan
    Reading(scan).take_in(Reading(scan, corrected_site.directory / "4.reading"))
    Reading(scan).correct({3: np.zeros((2, *scan.hu.shape[1:]), np.uint8)})
    assert train(*corrected_run.command) == 1
    assert "differs in: cases" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("reading", "message"),
    [
        ("", "No training scan has corrected masks"),
        ("5.reading", "belongs to another scan"),
        ("typo.reading", "There is no reading at"),
    ],
)
def test_unusable_reading(corrected_site, train, tmp_path, capsys, reading, message):
    table = corrected_site.directory / "other.csv"
    table.write_text(f"scan,patient,reading\n4.nii,4,{reading}")
    assert train("fine-tune", table, "--use-readings", "--out", tmp_path) == 1
    assert message in capsys.readouterr().err


def test_format_1_model_rejects_corrections(
    corrected_site, format_1_model, train, capsys, tmp_path
):
    table, options = corrected_site.directory / "scans.csv", ["--base", format_1_model]
    assert train("fine-tune", table, "--use-readings", *options, "--out", tmp_path) == 1
    assert "is of format 1" in capsys.readouterr().err

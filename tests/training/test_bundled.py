"""The bundled model's recipe, on a small synthetic substitute for the public data."""

import numpy as np
import pytest
import torch
from PIL import Image
from scan.builders import write_nifti

from napari_covid_severity import analyse
from napari_covid_severity.model.loading import (
    ANATOMY_DIRECTORY,
    BUNDLED_DIRECTORY,
    WEIGHTS_FILE,
    hash_file,
    load_model,
)
from napari_covid_severity.model.runtime.backends import create_onnx_session
from napari_covid_severity.model.shape import GRID_SHAPE, INPUT_CHANNELS, SHAPE_NETWORK_FILE
from napari_covid_severity.rendering.display import apply_window
from napari_covid_severity.scan.sample import generate_chest
from training.bundled import __main__ as recipe
from training.bundled.batches import BatchSampler
from training.bundled.initial_weights import load_shape_network, load_slice_network
from training.bundled.losses import compute_losses
from training.bundled.sources import TrainingSources

pytestmark = pytest.mark.slow


def create_lobes(lungs):
    level, row, _ = np.indices(lungs.shape)
    is_lower = 7.5 * level + 3 * row > 350
    lobes = np.where(lungs == 2, 1 + is_lower, np.where(is_lower, 5, 3 + (level > 19)))
    return (lobes * (lungs > 0)).astype(np.uint8)


def hash_shipped_files():
    paths = (*BUNDLED_DIRECTORY.iterdir(), *ANATOMY_DIRECTORY.iterdir())
    return {path: hash_file(path) for path in paths}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    tables = {
        "percent/labels.csv": ["image,patient,fold,percent"],
        "classes/labels.csv": ["image,patient,class"],
        "volumes/cases.csv": ["case,patient,values,ct,lesion,lung"],
        "slices/labels.csv": ["patient,image,lesion,lung"],
        "others/cases.csv": ["case,patient,ct,lungs_shown"],
    }
    percent_rows, class_rows, volume_rows, slice_rows, other_rows = tables.values()
    for name in (*tables, "lobes/"):
        (root / name.split("/")[0]).mkdir()
    affine = np.array([[0, 0, -3, 0], [0, -3, 0, 0], [-7.5, 0, 0, 0], [0, 0, 0, 1.0]])
    for grade, fraction in enumerate((0, 0.12, 0.38, 0.62, 0.9)):
        hu, lungs, lesions = generate_chest((40, 128, 128), fraction, fraction, seed=grade)
        for index in range(10, 30):
            name, image = f"{grade}_{index}.png", Image.fromarray(apply_window(hu[index]))
            image.save(root / "percent" / name)
            percent_rows.append(f"{name},p{index},{1 if index % 3 else 4},{100 * fraction:.0f}")
            if grade < 2 and index in (18, 19, 20):
                image.save(root / "classes" / name)
                class_rows.append(f"{name},c{index},{('normal', 'covid')[grade]}")
        if grade == 0:
            write_nifti(root / "others" / "clear.nii", hu, affine)
            other_rows.append("clear,clear,clear.nii,whole")
        if grade in (3, 4):
            write_nifti(root / "lobes" / f"0{grade}_lobes.nii.gz", create_lobes(lungs), affine)
        if grade in (1, 2):
            case = f"corona00{grade}"
            for part, values in (("ct", hu), ("lesion", lesions.view(np.uint8)), ("lung", lungs)):
                write_nifti(root / "volumes" / f"{case}_{part}.nii", values, affine)
                plane = apply_window(hu[20]) if part == "ct" else values[20]
                Image.fromarray(plane).save(root / "slices" / f"{grade}_{part}.png")
            lung_file = f"{case}_lung.nii" if grade == 2 else ""
            volume_rows.append(f"{case},{case},hu,{case}_ct.nii,{case}_lesion.nii,{lung_file}")
            slice_rows.append(f"sirm{grade + 2},{grade}_ct.png,{grade}_lesion.png,{grade}_lung.png")
    for name, rows in tables.items():
        (root / name).write_text("\n".join(rows))
    return root


@pytest.fixture(scope="module")
def sources(data_directory):
    return TrainingSources(data_directory)


class TestShortStage:
    @pytest.fixture(scope="class")
    @classmethod
    def original_hashes(cls):
        return hash_shipped_files()

    @pytest.fixture(scope="class")
    @classmethod
    def run_directory(cls, data_directory, tmp_path_factory, original_hashes, format_2_model):
        """It requests `format_2_model` to skip where the stage's initial commit is missing."""
        directory = tmp_path_factory.mktemp("run")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(recipe, "create_report", lambda model, _: model.directory)
            arguments = "--steps", "6", "--stage", "0", "--view-network", "--run", str(directory)
            recipe.main([str(data_directory), *arguments])
        return directory / "6-steps"

    def test_keeps_shipped_files(self, run_directory, original_hashes):
        assert hash_shipped_files() == original_hashes

    def test_writes_complete_model(self, run_directory):
        model = load_model(run_directory / "model")
        assert (model.has_fast_network, len(model.labels)) == (True, 75)
        names = {path.name for path in (run_directory / "anatomy").iterdir()}
        assert names == {path.name for path in ANATOMY_DIRECTORY.iterdir()}

    def test_continues_from_initial_weights(self, run_directory, format_2_model, sample):
        model = load_model(run_directory / "model")
        assert model.masks_hash != load_model(format_2_model).masks_hash
        assert analyse(sample, model=model).grade == "CT-2"


def test_losses_decrease_on_fixed_batch(sources):
    network = load_slice_network(BUNDLED_DIRECTORY / WEIGHTS_FILE)
    optimiser, batch = torch.optim.Adam(network.parameters(), 3e-4), BatchSampler(sources, [64])(0)
    totals = []
    for _ in range(8):
        total = torch.stack([*compute_losses(network(batch.images), batch, 0).values()]).sum()
        optimiser.zero_grad()
        total.backward()
        optimiser.step()
        totals.append(total.item())
    assert totals[-1] < 0.8 * totals[0]


def test_shape_network_loads_from_onnx():
    path = ANATOMY_DIRECTORY / SHAPE_NETWORK_FILE
    inputs = np.random.default_rng(0).random((1, len(INPUT_CHANNELS), *GRID_SHAPE), np.float32)
    expected = create_onnx_session(path).run(None, {"images": inputs})
    with torch.no_grad():
        actual = load_shape_network(path)(torch.from_numpy(inputs))
    for actual_logits, expected_logits in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_logits, expected_logits, atol=0.01)


def test_training_excludes_validation_patients(sources):
    expected_patients = {f"p{index}" for index in range(10, 30) if index % 3}
    assert {item.patient for item in sources.percent_slices} == expected_patients
    assert set(sources.volumes) == {"corona001", "clear"}
    assert (len(sources.healthy), len(sources.diseased)) == (2, 2)


def test_report_uses_validation_patients(data_directory, capsys):
    recipe.main([str(data_directory), "--figures-only"])
    report = capsys.readouterr().out
    assert "30 slices of 6 patients" in report
    assert "| corona002 | CT-2 |" in report
    assert "corona001" not in report

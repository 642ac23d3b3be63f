import json
import shutil

import pytest

from napari_covid_severity import ModelError, analyse
from napari_covid_severity.model import loading


@pytest.mark.parametrize("name", ["model/fast.onnx", "anatomy/shape.onnx", "anatomy/views.onnx"])
def test_hash_covers_each_network(name, tmp_path, monkeypatch):
    bundled = loading.load_model()
    directory = shutil.copytree(loading.BUNDLED_DIRECTORY, tmp_path / "model")
    anatomy = shutil.copytree(loading.ANATOMY_DIRECTORY, tmp_path / "anatomy")
    monkeypatch.setattr(loading, "ANATOMY_DIRECTORY", anatomy)
    assert loading.load_model(directory).hash == bundled.hash
    content = bytearray((tmp_path / name).read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / name).write_bytes(content)
    changed = loading.load_model(directory)
    assert changed.hash != bundled.hash
    assert changed.masks_hash == bundled.masks_hash


def test_invalid_directory_is_rejected(tmp_path):
    with pytest.raises(ModelError, match="not a usable model folder"):
        loading.load_model(tmp_path)


def test_newer_format_is_rejected(tmp_path):
    path = shutil.copytree(loading.BUNDLED_DIRECTORY, tmp_path / "model") / "settings.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(ModelError, match="newer release"):
        loading.load_model(path.parent)


def test_bundled_examples_are_balanced():
    model = loading.load_model()
    assert len(model.embeddings) == len(model.percents) == len(model.mask_thumbnails) == 75
    assert {model.labels.count(f"CT-{grade}") for grade in range(5)} == {15}


def test_bundled_model_is_compact():
    assert loading.load_model().has_fast_network
    assert sum(file.stat().st_size for file in loading.BUNDLED_DIRECTORY.iterdir()) < 50e6


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cpu-float"])
def test_format_2_model_grades_scan(format_2_model, sample, device):
    result = analyse(sample, model=format_2_model, device=device)
    assert result.grade == "CT-2"
    assert result.involvement_percent["right"] == pytest.approx(45, abs=7)

import json

import numpy as np
import pytest
import torch

from napari_covid_severity import ModelError, analyse, read_scan
from napari_covid_severity.analysis import create_backend, embed_slices
from napari_covid_severity.cli.train import UNET_ENCODERS
from napari_covid_severity.concurrency.inline import INLINE_EXECUTOR
from napari_covid_severity.model import segmenter
from napari_covid_severity.model.loading import load_model
from napari_covid_severity.model.networks.unet import UNet, WeightTransfer
from napari_covid_severity.staging.pipeline import Stager
from napari_covid_severity.store.support_set import SliceImage
from napari_covid_severity.training.metrics import compute_dice


@pytest.mark.slow
@pytest.mark.parametrize("encoder", UNET_ENCODERS)
def test_weight_transfers_receive_gradients(encoder):
    network = UNet(encoder)
    logits = network(torch.rand(2, 1, 101, 96) * 255)
    assert logits.shape == (2, 2, 101, 96)
    logits.square().sum().backward()
    transfers = [module for module in network.modules() if isinstance(module, WeightTransfer)]
    assert [bool(block.weigh.bias.grad.any()) for block in transfers] == [True] * 9


def test_cube_round_trip(chest):
    hu, lungs, _ = chest(0, 0)
    transform = segmenter.CubeTransform.from_volume(hu, (15, 3, 3), 96)
    restored = np.zeros_like(lungs)
    cube = transform.resample_to_cube((lungs > 0) * np.uint8(255))
    assert transform.depth == pytest.approx(96 * 300 / 355, rel=0.1)  # isotropic voxels
    transform.paste_mask(cube / np.float32(255), restored)
    assert compute_dice(restored, lungs) > 0.97


@pytest.fixture(scope="module")
def model_directory(train, chest, save_volume, tmp_path_factory):
    data, lines = tmp_path_factory.mktemp("volumes"), ["ct,lung,lesion,patient"]
    for patient in range(8, 12):
        volumes = zip(("ct", "lung", "lesion"), chest(0.38, patient), strict=True)
        names = [save_volume(data / f"{patient}_{k}.nii", volume).name for k, volume in volumes]
        if patient == 8:
            names[1] = ""  # as in MosMedData, so the lungs must be derived
        lines.append(",".join([*names, str(patient)]))
    (data / "cases.csv").write_text("\n".join(lines))
    options = "--test patient=11 --validation-share 0.3 --weights random --size 96 --steps 60"
    assert train("unet", data / "cases.csv", *options.split(), "--out", data / "model") == 0
    return data / "model"


@pytest.mark.slow
def test_unet_learns_masks(model_directory):
    rows = {row["masks"]: row for row in json.loads((model_directory / "masks.json").read_text())}
    axial, fused = rows["U-Net, axial"], rows["U-Net, three planes"]
    assert min(axial["lung Dice"], fused["lung Dice"]) > 0.8
    assert min(axial["lesion Dice"], fused["lesion Dice"]) > 0.6
    assert axial["lesion Dice"] != fused["lesion Dice"] != rows["shared trunk"]["lesion Dice"]


@pytest.mark.slow
def test_analysis_uses_unet_on_volume(model_directory, chest):
    result = analyse(read_scan(model_directory.parent / "11_ct.nii"), model=model_directory)
    _, lungs, lesions = chest(0.38, 11)
    reported = json.loads((model_directory / "masks.json").read_text())[-1]["lesion Dice"]
    assert compute_dice(result.lesions, lesions) == pytest.approx(reported)
    assert min(compute_dice(result.lungs == side, lungs == side) for side in (1, 2)) > 0.8


@pytest.mark.slow
def test_analysis_uses_unet_on_single_slice(model_directory, chest, slice_table):
    lungs = chest(0.38, 11)[1]
    scan = read_scan(slice_table.parent / "11_9.png", lung_window=True)
    result = analyse(scan, model=model_directory)
    assert compute_dice(result.lungs, lungs[9:10]) > 0.7
    model = load_model(model_directory)
    no_lungs = np.zeros_like(result.lungs)
    assert segmenter.segment_with_unet(scan, model, no_lungs, "cpu", INLINE_EXECUTOR) is None
    as_example = embed_slices([SliceImage(result.scan.hu[0])], model, create_backend(model))
    np.testing.assert_allclose(as_example, result.predictions.embeddings, atol=1e-4)


@pytest.mark.slow
def test_stager_rejects_unet_masks(model_directory):
    with pytest.raises(ModelError, match="not made for the masks") as error:
        Stager(model_directory)
    assert f'train staging DATA --base "{model_directory}"' in str(error.value)

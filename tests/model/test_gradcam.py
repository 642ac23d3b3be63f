import cv2
import numpy as np
import pytest

from napari_covid_severity.classification.heatmaps import (
    compute_embedding_gradients,
    compute_output_gradient,
)
from napari_covid_severity.classification.prototypes import Example, Prototypes
from napari_covid_severity.model.gradcam import compute_grad_cam
from napari_covid_severity.model.preprocessing import preprocess_slice


def test_feature_maps_sum_to_embedding(graded):
    embeddings, maps = graded.predictions.embeddings, graded.predictions.feature_maps
    assert np.abs(embeddings[12]).min() > 0
    np.testing.assert_allclose(np.sum(maps, axis=(2, 3)), embeddings, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("is_custom", "index", "label"), [(False, 12, 2), (True, 15, 1)])
def test_grad_cam_matches_library(graded, is_custom, index, label):
    import torch
    from pytorch_grad_cam import GradCAM

    predictions, prototypes = graded.predictions, graded.prototypes
    if is_custom:
        examples, classes = [Example("a", "one"), Example("b", "other")], ("one", "other")
        embeddings = predictions.embeddings[[8, 15]]
        prototypes = Prototypes(predictions.model, classes, examples, embeddings)
    feature_maps, embedding = predictions.feature_maps[index][None], predictions.embeddings[[index]]
    gradients = compute_embedding_gradients(prototypes, embedding, np.array([label]))
    (actual,) = compute_grad_cam(feature_maps, gradients)

    centres = torch.tensor(prototypes.centres[[0, label]])
    weights = torch.tensor(prototypes.dimension_weights)
    # Two disease classes are compared from their midpoint, an offset that the extent map carries.
    origin = centres.mean(0) * is_custom

    def compute_log_odds(maps):
        position = maps.sum(1) - origin * maps[0].sum() / embedding[0, 0]
        squared_distances = (weights * (position - (centres - origin)).square()).sum(1)
        return squared_distances[0] - squared_distances[1]

    flatten = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Flatten(2))
    cam = GradCAM(torch.nn.Sequential(flatten, torch.nn.PReLU(init=1)), [flatten[0]])
    (expected,) = cam(torch.tensor(feature_maps, requires_grad=True), [compute_log_odds])
    assert actual.max() == 1
    np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.mark.slow
def test_layer_cam_highlights_lesion(sample, graded):
    from napari_covid_severity.model.runtime.library_cam import compute_library_cam

    predictions, (image, box) = graded.predictions, preprocess_slice(sample.hu[12])
    gradient = compute_output_gradient(
        graded.prototypes, predictions.embeddings[12], predictions.feature_maps[12], 2
    )
    heatmap = compute_library_cam(predictions.model, "LayerCAM", image, gradient)
    heatmap, is_lesion = cv2.resize(heatmap, box.shape[::-1]), graded.lesions[12][box.region] > 0
    assert heatmap[is_lesion].mean() > 3 * heatmap[~is_lesion].mean()

"""Loss functions of the slice network. None of them synchronizes with a GPU."""

import torch
from torch import Tensor
from torch.nn import functional

from napari_covid_severity.model.embedding import TRAINED_TEXTURE_COUNT
from napari_covid_severity.model.networks.severity import SeverityOutput

from .batches import Batch
from .targets import Target

_DICE_SMOOTHING = 0.0016  # as a fraction of the image


def compute_losses(output: SeverityOutput, batch: Batch, _progress: float) -> dict[str, Tensor]:
    """Return the weighted loss terms of the network's `output` for `batch`."""
    targets = batch.targets.contiguous() / 255
    masked = slice(len(batch.patterns))
    with_percent = slice(masked.stop, masked.stop + len(batch.percents))
    logits = output.logits
    return {
        **_compute_mask_losses(logits[masked], targets[masked]),
        **_compute_percent_losses(logits[with_percent], targets[with_percent], batch.percents),
        "lesion_present": 0.1 * _compute_presence_loss(logits[with_percent.stop :]),
        "false_positive": 2 * _compute_false_positive_loss(logits, targets) / masked.stop,
        "pair": 0.3 * _compute_pair_loss(output.textures[masked], targets[masked], batch.patterns),
    }


def _compute_cross_entropy(logits: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    loss = functional.binary_cross_entropy_with_logits(logits, target, weight, reduction="sum")
    return loss / (weight.sum() + logits[0].numel() / 100)


def _compute_dice_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """Average the batch Dice and the per-slice Dice, so that small lesions count."""
    overlap, total = (prediction * target).mean((1, 2)), (prediction + target).mean((1, 2))
    batch_dice = (2 * overlap.sum() + _DICE_SMOOTHING) / (total.sum() + _DICE_SMOOTHING)
    slice_dice = (2 * overlap + _DICE_SMOOTHING) / (total + _DICE_SMOOTHING)
    return 1 - (batch_dice + slice_dice.mean()) / 2


def _compute_mask_losses(logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
    lung, lesion, left, consolidation, effusion, air, *weights = targets.unbind(1)
    lung_weight, lesion_weight, consolidation_weight, effusion_weight = weights
    lung_logit, lesion_logit, left_logit, consolidation_logit, *pleural_logits = logits.unbind(1)
    predicted_lung = lung_logit.sigmoid()
    predicted_lesion = predicted_lung * lesion_logit.sigmoid()
    lesion_given_lung = (lesion / lung.clamp(min=1e-3)).clamp(max=1)
    consolidation_given_lesion = (consolidation / lesion_given_lung.clamp(min=0.5)).clamp(max=1)
    # Hilar vessels have no lung label, but are not lesion.
    possible_lung = torch.maximum(lung, 1 - lung_weight)
    # Synthetic lesions are much larger than real ones, and must not dominate.
    lesion_weight = lesion_weight * (0.04 / lesion.mean((1, 2), True).clamp(min=0.04)).sqrt()
    return {
        "lung": 3 * _compute_cross_entropy(lung_logit, lung, lung_weight * (1 + 0.5 * lesion))
        + _compute_dice_loss(predicted_lung * lung_weight, lung * lung_weight),
        "lesion": _compute_cross_entropy(
            lesion_logit, lesion_given_lung, possible_lung * lesion_weight
        )
        + 1.3 * _compute_dice_loss(predicted_lesion * lesion_weight, lesion * lesion_weight),
        "side": 0.5 * _compute_cross_entropy(left_logit, left, lung),
        "consolidation": 0.25
        * _compute_cross_entropy(
            consolidation_logit, consolidation_given_lesion, consolidation_weight
        ),
        "effusion": 6 * _compute_cross_entropy(pleural_logits[0], effusion, effusion_weight),
        "pleural_air": 4 * _compute_cross_entropy(pleural_logits[1], air, torch.ones_like(air)),
    }


def _compute_false_positive_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Penalize the highest lesion logits of healthy slices, since a few pixels make one CT-1."""
    is_healthy = targets[:, Target.LESION].sum((1, 2)) == 0
    cost = functional.softplus(logits[:, 1]) * logits[:, 0].detach().sigmoid()
    cost = (cost * targets[:, Target.LESION_WEIGHT]).flatten(1)
    return 0.1 * (cost.topk(cost.shape[1] // 800).values.mean(1) * is_healthy).sum()


def _compute_presence_loss(logits: Tensor) -> Tensor:
    """Require a lesion in slices of the healthy slices' source, or that source implies health."""
    in_lung = logits[:, 1] + functional.logsigmoid(logits[:, 0].detach())
    highest = in_lung.flatten(1).topk(in_lung[0].numel() // 1000).values
    return functional.softplus(-highest).mean()


def _compute_percent_losses(logits: Tensor, targets: Tensor, percents: Tensor) -> dict[str, Tensor]:
    lung = logits[:, 0].detach().sigmoid().flatten(1)
    lesion_logit, expected = logits[:, 1].flatten(1), percents / 100
    predicted = (lung * lesion_logit.sigmoid()).sum(1) / (lung.sum(1) + 10)
    # The pseudo-mask is the highest-scoring lung pixels, up to the labelled percent.
    order = lesion_logit.detach().argsort(1, descending=True)
    cumulative = lung.gather(1, order).cumsum(1) / (lung.sum(1, keepdim=True) + 1)
    pseudo_mask = torch.zeros_like(lung).scatter(1, order, (cumulative < expected[:, None]).float())
    roots = (predicted + 0.01).sqrt(), (expected + 0.01).sqrt()
    highest_lung = logits[:, 0].flatten(1).topk(lung.shape[1] // 25).values
    return {
        "percent": 3 * functional.smooth_l1_loss(predicted, expected, beta=0.02)
        + 2 * functional.smooth_l1_loss(*roots, beta=0.02),
        "pseudo_mask": 0.5 * _compute_cross_entropy(lesion_logit, pseudo_mask, lung),
        "outline": _compute_cross_entropy(
            logits[:, 0], targets[:, Target.LUNG], targets[:, Target.LUNG_WEIGHT]
        ),
        # Without this term the network rejects a tight crop as a radiograph.
        "lung_present": 0.5 * functional.softplus(2 - highest_lung).mean(),
    }


def _compute_pair_loss(textures: Tensor, targets: Tensor, patterns: Tensor) -> Tensor:
    """Siamese loss: the pooled textures of two lesions differ as their patterns do."""
    lesion = functional.avg_pool2d(targets[:, Target.LESION, None], 4)
    area = lesion.sum((2, 3))
    pooled = (textures[:, :TRAINED_TEXTURE_COUNT] * lesion).sum((2, 3)) / area.clamp(min=1)
    is_labelled = ~patterns.isnan() & (area > 4)
    error = pooled - patterns.nan_to_num()
    pairs = is_labelled[:, None] & is_labelled
    return ((error[:, None] - error).square() * pairs).sum() / (pairs.sum() + 4)

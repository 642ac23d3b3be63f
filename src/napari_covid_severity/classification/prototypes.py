"""The nearest-prototype classifier, built from the bundled examples and the user's."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ..model.embedding import extent_to_percent
from ..model.loading import Model
from .grades import GRADES
from .metric import fit_dimension_weights
from .ordering import explain_implausible_label, find_order_violations
from .thresholds import fit_prototype_extents
from .weighting import compute_example_weights, compute_pairwise_distances

_LABEL_ERROR_PROBABILITY = 0.15  # above this, a disagreement is borderline rather than an error
_SAME_SCAN_EXPONENT = 0.25  # n slices of one class from one scan have total weight n ** exponent
_MAX_HEALTHY_EXTENT = 0.6


@dataclass(frozen=True)
class Example:
    """A labelled slice. `key` is a hash of its pixels, or `bundled-N`."""

    key: str
    label: str
    origin: str = "user"
    added_by: str = ""
    added_at: str = ""
    scan: str = ""  # `Scan.fingerprint`, if known
    slice: int | None = None
    masks: str = ""  # key of the masks stored with the example, if any


@dataclass(frozen=True, eq=False)
class Prototypes:
    """Labelled examples, and the nearest-prototype classifier that they define.

    Attributes:
        model: The model that produced the embeddings.
        classes: Class names.
        examples: Bundled and user examples.
        embeddings: Array of shape (example_count, dimension_count).
        name: Name of the support set.
        unused_examples: The reason, by key, for each user example omitted from `examples`.
    """

    model: Model
    classes: tuple[str, ...]
    examples: Sequence[Example] = field(repr=False)
    embeddings: NDArray[np.float32] = field(repr=False)
    name: str = "bundled"
    unused_examples: Mapping[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Build the classifier from the examples bundled with `model`."""
        examples = [Example(f"bundled-{n}", name, "bundled") for n, name in enumerate(model.labels)]
        return cls(model, tuple(model.settings.classes), examples, model.embeddings)

    @cached_property
    def hash(self) -> str:
        """Hash of the classes, images, masks and labels, independent of insertion order."""
        members = sorted((example.key + example.masks, example.label) for example in self.examples)
        return hashlib.sha256(repr((self.classes, members)).encode()).hexdigest()[:16]

    @cached_property
    def labels(self) -> NDArray[np.int_]:
        """Each example's index into `classes`."""
        indices = {name: index for index, name in enumerate(self.classes)}
        return np.array([indices[example.label] for example in self.examples], int)

    @cached_property
    def has_examples(self) -> NDArray[np.bool_]:
        """Whether each class has an included example. The other classes are never predicted."""
        return np.bincount(self.labels, self._base_weights, len(self.classes)) > 0

    @property
    def is_ordinal(self) -> bool:
        """Whether the classes are grades, which are ordered by extent."""
        return set(self.classes) <= set(GRADES)

    @cached_property
    def first_class_is_healthy(self) -> bool:
        """Whether class 0 represents lung without disease."""
        if self.is_ordinal or not self.model.settings.embeds_masks:
            return True
        return bool(self.has_examples[0] and self.centres[0, 0] < _MAX_HEALTHY_EXTENT)

    # Example selection

    @cached_property
    def _is_user(self) -> NDArray[np.bool_]:
        return np.array([example.origin == "user" for example in self.examples], bool)

    @cached_property
    def _membership(self) -> NDArray[np.bool_]:
        return self.labels == np.arange(len(self.classes))[:, None]

    @cached_property
    def _grades(self) -> NDArray[np.int_]:
        """Each class's index into `GRADES`."""
        return np.array([GRADES.index(name) for name in self.classes])

    @cached_property
    def _fits_thresholds(self) -> bool:
        """Whether the bundled examples define a complete scale, which user examples adjust."""
        if not (self.is_ordinal and self.model.settings.embeds_masks):
            return False
        if len(set(self.labels[~self._is_user])) < len(self.classes):
            return False
        return bool((np.diff(self._bundled_means[np.argsort(self._grades), 0]) > 0).all())

    @cached_property
    def _bundled_means(self) -> NDArray:
        membership = self._membership & ~self._is_user
        return membership @ self.embeddings / membership.sum(axis=1, keepdims=True)

    @cached_property
    def _exclusions(self) -> dict[int, str]:
        """The reason for each excluded example, by index."""
        if not (self.is_ordinal and self._is_user.any()) or self.model.settings.encoder:
            return {}
        grades, added = self._grades[self.labels], np.flatnonzero(self._is_user).tolist()
        if self._fits_thresholds:
            percents = extent_to_percent(self.embeddings[:, 0])
            reasons = {n: explain_implausible_label(grades[n], percents[n]) for n in added}
            return {index: reason for index, reason in reasons.items() if reason}

        def compute_weights(excluded: Sequence[int]) -> NDArray:
            return self._reweight(self._compute_base_weights(excluded))[np.argsort(self._grades)]

        return find_order_violations(self.model, self.embeddings, grades, added, compute_weights)

    @cached_property
    def set_aside(self) -> dict[str, str]:
        """The reason, by key, for each user example that is excluded from the prototypes."""
        excluded = {self.examples[index].key: reason for index, reason in self._exclusions.items()}
        return {**self.unused_examples, **excluded}

    def _compute_base_weights(self, excluded: Sequence[int]) -> NDArray:
        """Down-weight examples that share a scan and a label, since they are correlated."""
        groups = [(example.scan or n, example.label) for n, example in enumerate(self.examples)]
        for index in excluded:
            groups[index] = index, ""
        sizes = Counter(groups)
        weights = np.array([sizes[group] ** (_SAME_SCAN_EXPONENT - 1) for group in groups])
        weights[list(excluded)] = 0
        return weights

    @cached_property
    def _base_weights(self) -> NDArray:
        return self._compute_base_weights(list(self._exclusions))

    # Classification

    @cached_property
    def dimension_weights(self) -> NDArray:
        """Weight of each dimension's squared difference in the distance metric."""
        count, settings = self.embeddings.shape[1], self.model.settings
        if not settings.embeds_masks:
            return np.ones(count)
        if self.is_ordinal:
            return np.eye(count)[0]
        weights = fit_dimension_weights(self.embeddings, self.labels, self._base_weights)
        return weights * settings.temperature / 2  # the softmax then gives a Gaussian posterior

    def _apply_metric(self, embeddings: NDArray, others: NDArray) -> NDArray:
        scale = np.sqrt(self.dimension_weights)
        return compute_pairwise_distances(embeddings * scale, others * scale)

    @cached_property
    def class_spacing(self) -> float:
        """The typical distance between adjacent classes."""
        if self.model.settings.embeds_masks:
            relevant = self.dimension_weights > self.dimension_weights.max() / 9
            variance = self.model.settings.temperature / 2 * np.sum(relevant)
            return 1.0 if self.is_ordinal else 3 * float(np.sqrt(variance))
        labels, embeddings = np.array(self.model.labels), self.model.embeddings
        means = np.stack([embeddings[labels == name].mean(0) for name in dict.fromkeys(labels)])
        distances = compute_pairwise_distances(means, means)
        np.fill_diagonal(distances, np.inf)
        return float(np.median(distances.min(axis=1)))

    def _reweight(self, base_weights: NDArray) -> NDArray:
        points = self.embeddings * np.sqrt(self.dimension_weights) / self.class_spacing
        return compute_example_weights(points, self._membership * base_weights, self._is_user)

    @cached_property
    def _weights(self) -> NDArray:
        """Weight of each example in each class mean, shape (class_count, example_count)."""
        return self._reweight(self._base_weights * ~(self._is_user & self._fits_thresholds))

    @cached_property
    def _fitted_extents(self) -> NDArray:
        """The output of `fit_prototype_extents`, with columns in the order of `classes`."""
        order, added = np.argsort(self._grades), self._is_user
        fitted = fit_prototype_extents(
            self._bundled_means[order, 0],
            self._grades[order],
            self.embeddings[added, 0],
            self._grades[self.labels[added]],
            self._base_weights[added],
        )
        return fitted[:, np.argsort(order)]

    @cached_property
    def centres(self) -> NDArray[np.float32]:
        """The prototypes, shape (class_count, dimension_count); zero for an empty class."""
        centres = (self._weights @ self.embeddings).astype(np.float32)
        if self._fits_thresholds:
            centres[:, 0] = self._fitted_extents[0]
        return centres

    @cached_property
    def diameter(self) -> float:
        """The maximum distance between two prototypes."""
        centres = self.centres[self.has_examples]
        return float(self._apply_metric(centres, centres).max(initial=0))

    def compute_distances(self, embeddings: NDArray) -> NDArray:
        """Compute distances of shape (N, class_count), infinite for a class without examples.

        Args:
            embeddings: Array of shape (N, dimension_count).
        """
        return np.where(self.has_examples, self._apply_metric(embeddings, self.centres), np.inf)

    def compute_probabilities(self, distances: NDArray) -> NDArray:
        """Apply the softmax to negative squared distances; all zeros if there are no examples.

        Args:
            distances: The output of `compute_distances`.
        """
        if not self.has_examples.any():
            return np.zeros_like(distances)
        squared = distances**2 / self.model.settings.temperature
        scores = np.exp(squared.min(axis=1, keepdims=True) - squared)
        return scores / scores.sum(axis=1, keepdims=True)

    def find_nearest_examples(self, embedding: NDArray, count: int) -> list[tuple[Example, float]]:
        """Return the nearest examples with their distances. A user example wins a tie.

        Args:
            embedding: Query of shape (dimension_count,).
            count: Maximum number of examples.
        """
        distances = self._apply_metric(self.embeddings, embedding[None])[:, 0]
        order = np.lexsort((~self._is_user, distances.round(4)))
        return [(self.examples[index], float(distances[index])) for index in order[:count]]

    # Leave-one-out validation

    @cached_property
    def _leave_one_out_distances(self) -> NDArray:
        """Each example's distances to the prototypes fitted without it."""
        rows = np.arange(len(self.examples))
        distances = self.compute_distances(self.embeddings)
        # Removing an example of weight w scales its distance to the mean by 1 / (1 - w).
        distances[rows, self.labels] /= (1 - self._weights[self.labels, rows]).clip(1e-6)
        if self._fits_thresholds:
            extents = self.embeddings[self._is_user, :1]
            distances[self._is_user] = np.abs(extents - self._fitted_extents[1:])
        return distances

    @cached_property
    def leave_one_out_labels(self) -> list[str | None]:
        """Each example's leave-one-out prediction; None for the only example of a class."""
        sizes = np.bincount(self.labels)[self.labels]
        pairs = zip(self._leave_one_out_distances.argmin(axis=1), sizes, strict=True)
        return [self.classes[nearest] if size > 1 else None for nearest, size in pairs]

    @property
    def agreement(self) -> float | None:
        """Leave-one-out accuracy, or None if no class has two examples."""
        pairs = zip(self.examples, self.leave_one_out_labels, strict=True)
        matches = [example.label == label for example, label in pairs if label]
        return float(np.mean(matches)) if matches else None

    @property
    def suspected_label_errors(self) -> dict[str, str]:
        """The predicted class, by key, of each user example whose label is improbable."""
        probabilities = self.compute_probabilities(self._leave_one_out_distances)
        improbable = probabilities[range(len(self.labels)), self.labels] < _LABEL_ERROR_PROBABILITY
        rows = zip(self.examples, self.leave_one_out_labels, improbable.tolist(), strict=True)
        return {
            example.key: label
            for example, label, is_improbable in rows
            if example.origin == "user" and label and label != example.label and is_improbable
        }

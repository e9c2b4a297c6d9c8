"""A layer's loss on samples that it was not fitted to."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from torchksos.domains.box import Box
from torchksos.fits.fit import Fit
from torchksos.layers.regression import ShapeConstrainedRegression
from torchksos.objectives.dataset import Dataset, broadcast_batches
from torchksos.objectives.likelihoods import Likelihood
from torchksos.tables import Table
from torchksos.tuning.folds import Folds

#: With more distinct values than this, the gaps between them are too small to matter.
MAX_REPLICATED_VALUES = 20


@dataclass(frozen=True)
class HeldOut:
    """Training and test samples. Folds share x and y, and differ in a first axis of weights.

    Attributes:
        folds: `(..., N)`, the fold that holds each sample out, or -1; None with a validation set.
        test_count: How many samples are scored.
    """

    train: Dataset
    test: Dataset
    domain: Box
    folds: Tensor | None
    test_count: int

    @classmethod
    def from_folds(cls, dataset: Dataset, domain: Box, folds: Folds) -> "HeldOut":
        weights = _expand_weights(dataset)
        train_mask, test_mask = folds.train_mask.unsqueeze(-1), folds.test_mask.unsqueeze(-1)
        # An output that a split leaves without training samples is not scored in that split.
        trainable = (weights * train_mask > 0).any(-2, keepdim=True)
        test_weights = weights * (test_mask & trainable)
        if not test_weights.any():
            raise ValueError(
                "tune needs a split with training and test samples of positive weight: give two "
                "samples or more, or validation=(x, y)."
            )
        train = replace(dataset, weights=weights * (train_mask | ~trainable))
        count = int((test_weights > 0).any(-1).any(0).sum())
        return cls(
            train, _build_test_set(dataset, test_weights, domain), domain, folds.labels, count
        )

    @classmethod
    def from_validation(cls, dataset: Dataset, validation: Dataset, domain: Box) -> "HeldOut":
        weights = _expand_weights(validation)
        if not weights.any():
            raise ValueError("No row of the validation set counts.")
        count = len(validation.counted_x())
        train = (
            dataset
            if dataset.weights is None
            else replace(dataset, weights=_expand_weights(dataset))
        )
        return cls(train, _build_test_set(validation, weights, domain), domain, None, count)

    @cached_property
    def is_replicated(self) -> bool:
        """Whether one input takes a few values, each of which the folds both fit and score."""
        if self.folds is None or self.train.x.shape[-1] > 1:
            return False
        values = self.train.counted_x().unique()
        if len(values) > MAX_REPLICATED_VALUES:
            return False
        assert self.train.weights is not None
        trained_counts = [
            len(replace(self.train, weights=weights).counted_x().unique())
            for weights in self.train.weights
        ]
        return min(trained_counts) == len(values)

    def fit(self, layer: ShapeConstrainedRegression) -> Fit:
        """The fits to the training samples. A failure raises, whatever the layer's `on_failure`."""
        fit = call_layer(layer, self.train, layer, self.domain)
        if fit.errors:
            raise fit.errors[0]
        return fit

    def score(self, fit: Fit, layer: ShapeConstrainedRegression) -> Tensor:
        """The weighted mean loss of each problem and output, averaged over these."""
        test = self.test
        prediction, y = fit(test.x), _drop_output_axis(test.y, layer)
        if test.offset is not None:
            prediction = prediction + (
                test.offset if layer.loss.curves else _drop_output_axis(test.offset, layer)
            )
        if isinstance(layer.loss, Likelihood):
            # A masked y is zero, which may be invalid for the loss.
            y = y.where(
                _drop_output_axis(test.weights, layer) > 0, layer.loss.inverse_link(y.new_zeros(()))
            )
        losses = layer.loss(prediction, y)
        losses = losses if layer.outputs or layer.loss.curves else losses.unsqueeze(-1)
        assert test.weights is not None
        sums = [(losses * test.weights).sum(-2), test.weights.expand_as(losses).sum(-2)]
        total, mass = sums if self.folds is None else (part.sum(0) for part in sums)
        return (total[mass > 0] / mass[mass > 0]).mean()


def call_layer[T](
    method: Callable[..., T], dataset: Dataset, layer: ShapeConstrainedRegression, domain: Box
) -> T:
    """The result of the layer, or of its method `adapt`, for a dataset that has been read."""
    y, weights, offset = (
        _drop_output_axis(t, layer) for t in (dataset.y, dataset.weights, dataset.offset)
    )
    return method(Table(dataset.x, dataset.schema), y, weights, domain=domain, offset=offset)


def _drop_output_axis(tensor: Any, layer: ShapeConstrainedRegression) -> Any:
    return tensor if tensor is None or layer.outputs else tensor.squeeze(-1)


def _expand_weights(dataset: Dataset) -> Tensor:
    """The weights with all the batch's axes, so that the layer sees their axis of outputs."""
    weights = (
        dataset.x.new_ones(dataset.x.shape[-2], 1) if dataset.weights is None else dataset.weights
    )
    return weights.expand(*broadcast_batches(dataset.batch_shapes()), -1, -1)


def _build_test_set(dataset: Dataset, weights: Tensor, domain: Box) -> Dataset:
    """The samples with these weights. Those of weight zero move into the domain."""
    counted = dataset.counted()
    x = (
        dataset.x
        if counted is None
        else dataset.x.where(counted.unsqueeze(-1), domain.lower.to(dataset.x))
    )
    return replace(dataset, x=x, weights=weights)

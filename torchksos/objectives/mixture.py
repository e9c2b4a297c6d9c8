"""Fitting `y = Σ_k m_k f_k(x)`: K outputs of one shape, which one loss reads together.

The loss is built as that of a scalar function with the features `m ⊗ φ(x)`, `m` and one. So the
ridge also falls on the differences of the K intercepts, which equal weights leave undetermined.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchksos.errors import UnsupportedError
from torchksos.features.feature_map import FeatureMap
from torchksos.objectives.cost import Cost
from torchksos.objectives.dataset import Dataset
from torchksos.programs.conic import AffineMap
from torchksos.tables import read_numbers
from torchksos.tensors import cat_problems, is_traced

#: By how much a sample's weights may miss a sum of one, unless their dtype rounds more.
SUM_TOLERANCE = 1e-3


@dataclass(frozen=True)
class MixtureFeatures(FeatureMap):
    """The features of a mixture, at points whose last K columns are the mixture weights."""

    components: FeatureMap

    @classmethod
    def from_components(cls, space: FeatureMap) -> "MixtureFeatures":
        if space.coupled:
            raise UnsupportedError("components= needs a scalar kernel, not a matrix-valued one.")
        return cls(space.summands, 1, space.intercept, space.variance, space)

    @property
    def rank(self) -> int:
        return self.components.size

    def compute_features(self, x: Tensor, channel: int) -> Tensor:
        space = self.components
        x, mixture = x.split([x.shape[-1] - space.outputs, space.outputs], -1)
        features = space.compute_features(x, 0)
        products = (mixture.unsqueeze(-1) * features[..., None, : space.rank]).flatten(-2)
        constants = [mixture, features[..., space.rank :]] * space.intercept
        return cat_problems([products, *constants], -1)

    def convert_cost(self, cost: Cost) -> Cost:
        """A cost in these features as one of the components' variables."""
        size, squared, hinge = self.rank, cost.squared, cost.hinge
        if squared is not None:
            squared = squared[0][..., :size, :size], squared[1][..., :size], squared[2]
        if hinge is not None:
            columns = torch.arange(size, device=cost.ridge.device).unsqueeze(0)
            rows = AffineMap(hinge.rows.matrix[..., :size], hinge.rows.offset, columns)
            hinge = replace(hinge, rows=rows)
        centre = cost.centre.expand(-1, self.components.outputs)
        return replace(
            cost,
            centre=centre,
            squared=squared,
            hinge=hinge,
            squared_proxy=None,
            is_separable=False,
        )


def attach_mixture(dataset: Dataset, mixture: Any, component_count: int | None) -> Dataset:
    """The dataset with validated mixture weights. Those of samples without weight may be NaN."""
    if (mixture is None) != (component_count is None):
        raise TypeError(
            "mixture= and components= go together: build the layer with components=K, and call it "
            f"with mixture= of the shape (..., N, K). The layer has components={component_count}."
        )
    if component_count is None:
        return dataset
    given = read_numbers(mixture, "mixture").to(dataset.x.device)
    expected_shape = (dataset.x.shape[-2], component_count)
    if given.shape[-2:] != expected_shape:
        raise ValueError(
            f"mixture must be (..., N, K) = (..., {expected_shape[0]}, {component_count}), but has "
            f"the shape {tuple(given.shape)}."
        )
    if dataset.weights is not None:
        given = given.where(dataset.weights > 0, 1 / component_count)
    return replace(dataset, mixture=normalise_mixture(given))


def append_mixture(dataset: Dataset) -> Dataset:
    """A flattened dataset with the points that `MixtureFeatures` reads."""
    assert dataset.mixture is not None
    return replace(dataset, x=cat_problems([dataset.x, dataset.mixture], -1))


def normalise_mixture(mixture: Tensor, allow_nan: bool = False) -> Tensor:
    """Float64 weights that sum to one. A traced graph gives NaN for those off the simplex."""
    precision = torch.finfo(mixture.dtype if mixture.is_floating_point() else torch.float64).eps
    mixture = mixture.double()
    total = mixture.sum(-1, keepdim=True)
    is_invalid = (mixture < 0).any(-1, keepdim=True)
    is_invalid = is_invalid | ((total - 1).abs() > max(SUM_TOLERANCE, 2 * precision))
    if is_traced():
        return mixture / total.where(~is_invalid, torch.nan)
    if not allow_nan:
        is_invalid = is_invalid | total.isnan()
    if is_invalid.any():
        raise ValueError(
            "Each sample's mixture weights must be non-negative and sum to one, but one has "
            f"{mixture[is_invalid.squeeze(-1)][0].tolist()}. Apply softmax(-1)."
        )
    return mixture / total


def mix_components(values: Tensor, mixture: Any, allow_nan: bool) -> Tensor:
    """`Σ_k m_k values_k` for values `(..., K)`, within the bounds that they all meet."""
    given = read_numbers(mixture, "mixture").to(values.device)
    sizes = zip(reversed(given.shape), reversed(values.shape))
    if given.shape[-1:] != values.shape[-1:] or any(a != b and a != 1 and b != 1 for a, b in sizes):
        raise ValueError(
            f"mixture must be (..., M, K) and broadcast with the components' values "
            f"{tuple(values.shape)}, but has the shape {tuple(given.shape)}."
        )
    mixed = (normalise_mixture(given, allow_nan) * values).sum(-1)
    detached, lowest, highest = mixed.detach(), values.detach().amin(-1), values.detach().amax(-1)
    return (detached.clamp(lowest, highest) + (mixed - detached)).to(values.dtype)

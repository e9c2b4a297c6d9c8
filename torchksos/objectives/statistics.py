"""Reducing a dataset to the statistics that a program needs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from torchksos.features.feature_map import FeatureMap
from torchksos.objectives.dataset import Dataset
from torchksos.tensors import iterate_chunks, multiply_batches

#: Sums a tensor over the processes that share one fit's samples.
Total = Callable[[Tensor], Tensor]

#: The typical weight is at least this share of the mean one, which keeps the ridge above rounding.
MIN_RELATIVE_WEIGHT = 1e-6
#: Each chunk leaves an r × r matrix behind, so wider features than this still take long chunks.
MAX_CHUNK_WIDTH = 128


@dataclass(frozen=True)
class Sample:
    """Flattened samples with each output's weights summing to one, and y centred.

    Attributes:
        y: `(B, Q, N)`, less `centre`.
        weights: `(B, Q, N)`, whose first two axes may be one; None if all are equal.
        centre: `(B, Q)`, without gradients.
        target_variance: `(B, Q)`, the weighted mean of the squared `y`.
    """

    x: Tensor
    y: Tensor
    weights: Tensor | None
    centre: Tensor
    target_variance: Tensor
    total: Total

    @classmethod
    def of(cls, dataset: Dataset, intercept: bool, total: Total) -> "Sample":
        y, weights = dataset.y.mT, None
        if dataset.weights is not None:
            weights = dataset.weights.mT.expand(-1, -1, y.shape[-1])
            mass = total(weights.sum(-1, keepdim=True))
            # An output without samples is the function of least norm, unless it has an intercept.
            if not (mass if intercept else mass.sum(1)).all():
                problem, output = (mass[..., 0] == 0).nonzero()[0].tolist()
                raise ValueError(
                    f"No row counts for output {output} of problem {problem}: each needs one that "
                    "is unmasked and has a positive weight."
                )
            weights = weights / mass.where(mass > 0, 1)

        def average(values: Tensor) -> Tensor:
            return values.mean(-1) if weights is None else total((weights * values).sum(-1))

        with torch.no_grad():
            centre = average(y) if intercept else 0 * average(y)
        y = y - centre.unsqueeze(-1)
        return cls(dataset.x, y, weights, centre, average(y * y), total)

    def get_weights(self) -> Tensor:
        """The weights, with a last axis of one if all are equal."""
        return (
            self.y.new_full((1, 1, 1), 1 / self.y.shape[-1])
            if self.weights is None
            else self.weights
        )

    def count_samples(self) -> Tensor | float:
        """`(B, Q)`: the number of samples with a positive weight."""
        if self.weights is None:
            return float(self.y.shape[-1])
        return self.total((self.weights > 0).sum(-1, dtype=torch.float64))

    def compute_typical_values(self) -> tuple[Tensor | None, Tensor]:
        """The typical weight `(B,)` over the mean one, and the variance `(B, Q)` of typical y.

        A few samples can hold nearly all the weight, while the others still decide the shape.
        """
        if self.weights is None:
            return None, self.target_variance
        count = torch.as_tensor(self.count_samples()).clamp_min(1).unsqueeze(-1)
        relative = self.weights * count
        logs = relative.clamp_min(MIN_RELATIVE_WEIGHT).log().where(relative > 0, 0)
        typical = self.total((logs / count).sum(-1, keepdim=True)).exp()
        capped = relative / (relative + typical)
        variance = self.total((capped * self.y.square()).sum(-1))
        return typical[..., 0].amin(1), variance / self.total(capped.sum(-1)).clamp_min(1e-300)

    def moments(self, space: FeatureMap, design: Tensor | None) -> tuple[Tensor, Tensor]:
        """The weighted `ΦᵀΦ`, `(B, Q, c, c)` where Q may be one, and `Φᵀy`, `(B, Q, c)`."""
        sample_count = self.y.shape[-1]

        def reduce_chunk(
            x: Tensor, y: Tensor, weights: Tensor | None = None
        ) -> tuple[Tensor, Tensor]:
            if weights is None and design is None and not space.coupled:
                features = space.compute_features(x, 0)
                gram = _compute_gram(features)
                return gram.unsqueeze(1), multiply_batches(y.mT, features)
            features = space.design(x) if design is None else design
            weighted = features if weights is None else features * weights.mT.unsqueeze(-1)
            if weighted.shape[:2] == (1, 1):
                return weighted.mT @ features, y.mT @ weighted[0, 0]
            return weighted.mT @ features, (y.mT.unsqueeze(-2) @ weighted).squeeze(-2)

        tensors = [self.x, self.y.mT] + ([] if self.weights is None else [self.weights.mT])
        copies = max(len(self.x), 1 if self.weights is None else self.weights.shape[:2].numel())
        width = min(space.rank, MAX_CHUNK_WIDTH) * copies
        parts = (
            iterate_chunks(reduce_chunk, width, *tensors)
            if design is None
            else [reduce_chunk(*tensors)]
        )
        # A running sum: a matrix kept for each chunk would fragment the heap.
        gram, moment = map(self.total, reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), parts))
        return (
            (gram / sample_count, moment / sample_count) if self.weights is None else (gram, moment)
        )


def _compute_gram(features: Tensor) -> Tensor:
    if not features.requires_grad or features.numel() < 2**16:
        return torch.bmm(features.mT, features)
    # The two factors have the same gradient, so one product gives both.
    half = torch.bmm(features.mT, features.detach())
    return half + (half - half.detach()).mT

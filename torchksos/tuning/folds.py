"""The training and test samples of each split of a cross-validation."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from torchksos.errors import TooLargeError
from torchksos.objectives.dataset import Dataset, broadcast_batches

#: No more folds are solved than it takes to hold out this many samples.
MAX_TEST_SAMPLES = 4000
#: The limit on the number of explicit splits times the number of samples.
MAX_SPLIT_ENTRIES = 20_000_000

#: The indices of the training samples and of the test samples.
type Split = tuple[Any, Any]


@runtime_checkable
class Splitter(Protocol):
    """A scikit-learn cross-validator."""

    def split(self, X: Any, y: Any, groups: Any) -> Iterable[Split]: ...

    def get_n_splits(self) -> int: ...


@dataclass(frozen=True)
class Folds:
    """K splits. The masks are `(K, ..., N)`, with at least one batch axis after the first.

    That axis keeps the splits apart from a batch that only the constraints have.

    Attributes:
        labels: `(..., N)`, the last split that tests each sample, or -1.
    """

    train_mask: Tensor
    test_mask: Tensor
    labels: Tensor


def build_folds(
    dataset: Dataset, folds: int | Splitter | Iterable[Split], groups: Any, seed: int
) -> Folds:
    """The splits for `tune`'s argument `folds`."""
    if groups is not None and not isinstance(folds, Splitter):
        raise ValueError("groups needs a splitter that uses it, such as folds=GroupKFold().")
    batch = broadcast_batches(dataset.batch_shapes())
    mask_shape = (-1, *[1] * max(len(batch), 1))
    if isinstance(folds, Integral) and int(folds) >= 2:
        labels = _assign_folds(dataset, batch, int(folds), seed)
        test_mask = labels == labels[labels >= 0].unique().view(*mask_shape, 1)
        return Folds(~test_mask, test_mask, labels)
    if isinstance(folds, Splitter):
        x, y = (t.flatten(0, -3)[0] if t.ndim > 2 else t for t in (dataset.x, dataset.y))
        folds = folds.split(x.numpy(force=True), y.squeeze(-1).numpy(force=True), groups)
    if not isinstance(folds, Iterable) or isinstance(folds, str):
        raise ValueError(
            "folds must be an integer of at least 2, a scikit-learn splitter or pairs of "
            f"(training, test) indices, not {folds!r}."
        )
    sample_count = dataset.x.shape[-2]
    train_mask, test_mask = _read_splits(folds, sample_count).to(dataset.x.device).unbind(1)
    split_numbers = torch.arange(len(test_mask), device=test_mask.device).unsqueeze(-1)
    labels = split_numbers.where(test_mask, -1).amax(0).expand(*batch, -1)
    shape = (*mask_shape, sample_count)
    return Folds(train_mask.reshape(shape), test_mask.reshape(shape), labels)


def _read_splits(splits: Iterable[Split], sample_count: int) -> Tensor:
    """The training and test masks `(K, 2, N)`."""
    max_split_count = max(MAX_SPLIT_ENTRIES // sample_count, 10)
    masks = []
    for train, test in itertools.islice(splits, max_split_count + 1):
        masks.append(np.zeros((2, sample_count), dtype=bool))
        masks[-1][0, np.asarray(train)] = masks[-1][1, np.asarray(test)] = True
    if not masks:
        raise ValueError("folds holds no split. An exhausted generator must be created again.")
    if len(masks) > max_split_count:
        raise TooLargeError(
            f"folds has over {max_split_count} splits of {sample_count} samples: use fewer splits."
        )
    return torch.from_numpy(np.stack(masks))


def _assign_folds(dataset: Dataset, batch: torch.Size, fold_count: int, seed: int) -> Tensor:
    """Each sample's fold `(..., N)`, or -1 for a sample that is never tested."""
    given = torch.ones_like(dataset.y[..., :1]) if dataset.weights is None else dataset.weights
    x, y, weights = (
        tensor.expand(*batch, -1, -1).reshape(-1, *tensor.shape[-2:]).numpy(force=True)
        for tensor in (dataset.x, dataset.y, given)
    )
    generator = np.random.default_rng(seed)
    labels = np.full(x.shape[:2], -1)
    for problem in range(len(x)):
        index = np.flatnonzero(weights[problem].any(-1))
        # The canonical order makes the folds independent of the order of the samples.
        index = index[
            np.lexsort([*y[problem, index].T, *weights[problem, index].T, *x[problem, index].T])
        ]
        # Folds are stratified by x only: stratifying ties by y would hide the noise.
        index = generator.permutation(index)
        index = index[np.lexsort(x[problem, index].T[::-1])]
        blocks = np.tile(np.arange(fold_count), (len(index) // fold_count + 1, 1))
        labels[problem, index] = generator.permuted(blocks, axis=1).ravel()[: len(index)]
    solved_count = math.ceil(fold_count * MAX_TEST_SAMPLES / max(int((labels >= 0).sum()), 1))
    labels[labels >= solved_count] = -1
    return torch.from_numpy(labels).view(*batch, -1).to(dataset.x.device)

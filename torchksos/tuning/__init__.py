"""Learning a layer's parameters by backprop on held-out loss."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchksos.domains.box import Box
from torchksos.layers.regression import ShapeConstrainedRegression
from torchksos.objectives.dataset import Dataset
from torchksos.solvers import AutoSolver, TorchSolver
from torchksos.tables import Table, check_alignment, read_query
from torchksos.tensors import eager, map_tensors
from torchksos.tuning.folds import Split, Splitter, build_folds
from torchksos.tuning.held_out import HeldOut, call_layer
from torchksos.tuning.search import Search


@dataclass(frozen=True)
class Tuning:
    """What `tune` found.

    Attributes:
        loss: The held-out loss of the parameters that the layer now has.
        history: The held-out loss of each trial in turn; infinite where a solve failed.
        domain: The domain of all trials.
        folds: `(..., N)`, the fold that held each sample out, or -1; None with a validation set.
    """

    loss: float
    history: tuple[float, ...]
    domain: Box
    folds: Tensor | None


def resolve_device(device: torch.device | str) -> torch.device:
    """The device of that name, where `"auto"` is CUDA if there is one."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return torch.device(device)


@eager
def tune(
    layer: ShapeConstrainedRegression,
    x: Any,
    y: Any,
    weights: Any = None,
    mask: Any = None,
    *,
    offset: Any = None,
    validation: Sequence[Any] | None = None,
    folds: int | Splitter | Iterable[Split] = 5,
    groups: Any = None,
    steps: int = 30,
    scan: bool = True,
    seed: int = 0,
    device: torch.device | str = "auto",
    progress: bool = True,
) -> Tuning:
    """Learn the layer's parameters by backprop on held-out loss, and leave the best in it.

    `layer.adapt` first chooses the default bandwidth and the warp from all samples. A coarse scan
    of the bandwidth and the ridge finds a starting point, and BFGS descends the log of the loss.
    Each trial is one call of the layer, with the folds as its batch. Under `solver="auto"` the
    trials run on the torch solver.

    Args:
        layer: Its parameters that require grad are learned. It ends on the device where it began.
        x: As the layer takes it, like `y`, `weights` and `mask`.
        y: The targets.
        weights: They weigh the held-out loss too.
        mask: False where an entry is missing.
        offset: As the layer takes it.
        validation: `(x, y)`, optionally with weights, a mask and an offset, to
            score in place of folds.
        folds: The number of folds of the cross-validation; a scikit-learn splitter such as
            `TimeSeriesSplit()`; or pairs of training and test indices.
        groups: One label per sample, for a splitter such as `GroupKFold()`.
        steps: The most trials of a descent.
        scan: False only descends from the present parameters, which suits a tuned layer.
        seed: It decides the folds.
        device: Where to solve; `"auto"` is CUDA if there is one.
        progress: Whether to show a progress bar.

    Example:
        >>> import torchksos as ks
        >>> x = torch.linspace(0, 1, 60)
        >>> y = (8 * x - 4).tanh() + 0.1 * torch.randn(60)
        >>> layer = ks.ShapeConstrainedRegression([ks.Increasing()])
        >>> tuning = ks.tune(layer, x, y, folds=3, progress=False)
        >>> tuning.loss < tuning.history[0]
        True
    """
    from tqdm import tqdm

    if not isinstance(layer, ShapeConstrainedRegression):
        raise TypeError(f"tune takes a ShapeConstrainedRegression, not {type(layer).__name__}.")
    if not isinstance(steps, int | np.integer) or steps < 0:
        raise ValueError(f"steps must be a non-negative integer, not {steps!r}.")
    check_alignment(x=x, groups=groups)
    if validation is not None and not (
        isinstance(validation, tuple | list) and 2 <= len(validation) <= 5
    ):
        raise TypeError("validation must be (x, y), optionally followed by weights, mask, offset.")
    original_device, device, solver = layer.ridge.theta.device, resolve_device(device), layer.solver

    def read_dataset(
        x: Any, y: Any, weights: Any = None, mask: Any = None, offset: Any = None
    ) -> Dataset:
        dataset = Dataset.read(x, y, weights, mask, layer.outputs, offset)
        return map_tensors(dataset, lambda tensor: tensor.detach().to(device))

    datasets = [read_dataset(x, y, weights, mask, offset)]
    schema = datasets[0].schema
    if validation is not None:
        check_alignment(**dict(zip(("x", "y", "weights", "mask", "offset"), validation)))
        if hasattr(y, "iloc") and hasattr(validation[1], "iloc"):
            check_alignment(y=y.iloc[:0], validation_y=validation[1].iloc[:0])
        query = read_query(validation[0], schema, "the validation x", allow_missing=True)
        datasets.append(read_dataset(Table(query, schema), *validation[1:]))
    if len({dataset.x.shape[-1] for dataset in datasets}) > 1:
        raise ValueError("The validation set must have as many inputs as x.")
    if len({dataset.offset is None for dataset in datasets}) > 1:
        raise ValueError("Give an offset for both the training and the validation set, or neither.")
    points = torch.cat([dataset.counted_x() for dataset in datasets])
    domain = (layer.domain or layer.default_domain(points, schema=schema)).expand(
        points.shape[-1], "The domain"
    )
    held_out = (
        HeldOut.from_folds(datasets[0], domain, build_folds(datasets[0], folds, groups, seed))
        if validation is None
        else HeldOut.from_validation(datasets[0], datasets[1], domain)
    )
    with tqdm(desc="tune", unit=" trials", disable=not progress) as bar:
        search = Search(layer.to(device), held_out, bar)
        warp, bandwidth_factors = layer.warp, layer.bandwidth_factors
        try:
            if scan or layer.adaptive:
                call_layer(layer.adapt, datasets[0], layer, domain)
            # Each trial has a program of another size, which cvxpylayers would compile anew.
            layer.solver = TorchSolver() if isinstance(solver, AutoSolver) else solver
            search.run(steps, scan)
        finally:
            search.assign(search.best.point)
            if search.best.loss == math.inf:
                layer.warp, layer.bandwidth_factors = warp, bandwidth_factors
            layer.to(original_device).solver = solver
    fold = None if held_out.folds is None else held_out.folds.to(original_device)
    return Tuning(search.best.loss, tuple(trial.loss for trial in search.trials), domain, fold)

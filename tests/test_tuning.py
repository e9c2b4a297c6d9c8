import copy
import math
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.model_selection import GroupKFold, ShuffleSplit, TimeSeriesSplit
from torch import nn

import torchksos as ks
from torchksos.tuning.descent import descend

Layer = ks.ShapeConstrainedRegression


def tune(layer, *data, device="cpu", **options):
    return ks.tune(layer, *data, device=device, progress=False, **options)


def sample(function=torch.sqrt, rows=40, noise=0.1):
    x = torch.rand(rows, dtype=torch.float64)
    return x, function(x) + noise * torch.randn(rows, dtype=torch.float64)


@torch.no_grad()
def fold_by_fold(layer, x, y, tuning, weights=None):
    """The held-out loss from separate fits that never see the other rows."""
    weights = torch.ones_like(y) if weights is None else weights
    total = 0
    for fold in range(tuning.folds.max() + 1):
        held, kept = tuning.folds == fold, (tuning.folds != fold) & (weights > 0)
        fit = layer(x[kept], y[kept], weights[kept], domain=tuning.domain)
        total += layer.loss(fit(x[held]), y[held]).reshape(held.sum(), -1).mean(1) @ weights[held]
    return (total / weights.sum()).item()


CURVES = {
    "root": (torch.sqrt, 0.1, [ks.Increasing(), ks.Concave()]),
    "step": (lambda x: (12 * x - 6).tanh(), 0.2, [ks.Increasing()]),
    "ripple on a trend": (lambda x: 2 + x + 0.5 * (40 * x).sin(), 0.2, [ks.NonNegative()]),
    "noise": (torch.zeros_like, 1.0, [ks.Bounded(-1, 1)]),
    "nearly exact": (lambda x: (3 * x).exp(), 0.01, []),
}


@pytest.mark.parametrize("name", CURVES)
def test_it_ends_within_a_percent_of_a_grid_search(name):
    function, noise, shapes = CURVES[name]
    (x, y), (x_test, y_test) = sample(function, 60, noise), sample(function, 150, noise)
    layer = Layer(shapes, solver="torch")
    tuning = tune(layer, x, y, validation=(x_test, y_test))

    @torch.no_grad()
    def score(model):
        return (model(x, y, domain=tuning.domain)(x_test) - y_test).square().mean().item()

    def search(bandwidths, ridges):
        grid = ((bandwidth, ridge) for bandwidth in bandwidths for ridge in ridges)
        return min(
            (score(Layer(shapes, kernel=ks.Gaussian(b), ridge=r, solver="torch")), b, r)
            for b, r in grid
        )

    _, bandwidth, ridge = search(np.geomspace(0.04, 5, 11), np.geomspace(1e-7, 10, 9))
    best, *_ = search(bandwidth * np.geomspace(0.8, 1.25, 5), ridge * np.geomspace(0.3, 3, 5))
    assert score(layer) == pytest.approx(tuning.loss, rel=2e-3)
    assert tuning.loss <= 1.01 * best
    assert len(tuning.history) < 60


@pytest.mark.parametrize("bandwidth, ridge", [(1e-4, 1e-3), (500.0, 1e3)])
def test_it_leaves_a_start_that_fails_or_is_flat(bandwidth, ridge):
    x, y = sample(lambda x: (6 * x).sin())
    far = tune(Layer(kernel=ks.Gaussian(bandwidth), ridge=ridge), x, y)
    assert far.history[0] > 10 * far.loss
    assert far.loss < 1.02 * tune(Layer(ridge=1e-3), x, y).loss


@pytest.mark.parametrize("loss", [ks.Squared(), ks.Huber(0.1), ks.Pinball([0.2, 0.8])], ids=repr)
def test_the_record_is_the_weighted_loss_of_the_parameters_left(loss, device):
    x, y = sample()
    weights, mask = torch.rand_like(x), torch.rand_like(x) < 0.8
    layer = Layer([ks.Increasing()], loss=loss, solver="torch")
    holes = [tensor.where(mask, torch.nan) for tensor in (x + 3, y)]
    tuning = tune(layer, *holes, weights, mask, folds=3, steps=0, device=device)
    assert tuning.loss == min(tuning.history) and tuning.domain == ks.Box.around(x[mask] + 3)
    assert torch.equal(tuning.folds >= 0, mask)
    assert all(p.device.type == "cpu" and p.grad is None for p in layer.parameters())
    expected = fold_by_fold(layer, x + 3, y, tuning, weights * mask)
    assert tuning.loss == pytest.approx(expected, rel=2e-3)


def test_units_and_order_do_not_matter():
    x, y = sample(rows=30)
    order = torch.randperm(30)
    layers = [Layer(), Layer()]
    first = tune(layers[0], x, y)
    second = tune(layers[1], pd.Series(1.7e9 + 3e7 * x[order]), (1e-9 * y[order]).numpy())
    assert second.loss == pytest.approx(1e-18 * first.loss, rel=1e-5, abs=0)
    for own, other in zip(*(layer.parameters() for layer in layers)):
        assert own.item() == pytest.approx(other.item(), abs=1e-3)


def test_the_seed_decides_the_folds():
    x, y = sample()
    runs = [tune(Layer(), x, y, steps=0, seed=seed) for seed in (1, 1, 2)]
    assert runs[0].history == runs[1].history != runs[2].history
    assert runs[0].folds.bincount().tolist() == [8] * 5


def test_equal_samples_are_spread_over_the_folds():
    x = torch.arange(100.0) % 2
    folds = tune(Layer(), x, x, steps=0).folds
    assert [folds[x == level].bincount().tolist() for level in (0, 1)] == [[10] * 5] * 2


@pytest.mark.parametrize(
    "splitter", [TimeSeriesSplit(3), GroupKFold(2), ShuffleSplit(3, random_state=0)], ids=type
)
def test_a_splitter_decides_the_training_and_test_samples(splitter):
    x, y = sample()
    groups = np.array(list("abcd") * 10) if isinstance(splitter, GroupKFold) else None
    layer = Layer([ks.Increasing()], solver="torch")
    tuning = tune(layer, x, y, folds=splitter, groups=groups, steps=0)
    splits = list(splitter.split(x, y, groups))
    errors = [layer(x[a], y[a], domain=tuning.domain)(x[b]) - y[b] for a, b in splits]
    assert tuning.loss == pytest.approx(torch.cat(errors).square().mean().item(), rel=2e-3)
    assert tune(layer, x, y, folds=splits, scan=False, steps=0).loss == pytest.approx(tuning.loss)


def test_constraints_and_validation_columns_are_matched_by_label():
    x, y = sample()
    frame = pd.DataFrame({"noise": torch.rand(40), "dose": x})
    options = {"kernel": ks.Additive(2, learn=False), "learn": False}
    layer = Layer([ks.Decreasing("dose")], **options)
    tuning = tune(layer, frame, y, validation=(frame[["dose", "noise"]], y))
    expected = Layer([ks.Decreasing(1)], **options)(frame.to_numpy(), y)(frame.to_numpy())
    assert tuning.loss == pytest.approx((expected - y).square().mean().item(), rel=2e-3)


def test_many_rows_need_fewer_folds():
    tuning = tune(Layer(), *sample(rows=20_000), steps=0)
    assert (tuning.folds + 1).bincount().tolist() == [16_000, 4_000]


def test_outputs_and_tasks_with_their_own_rows():
    x = torch.rand(2, 24, 1, dtype=torch.float64)
    y = torch.cat([(9 * x).sin(), x], -1) + 0.05 * torch.randn(2, 24, 2)
    mask = torch.rand(2, 24, 2) < 0.8
    layer = Layer(outputs=2, domain=ks.Box(0, 1))
    tuning = tune(layer, x, y, mask=mask, folds=2)
    errors = torch.zeros_like(y)
    for task in range(2):
        for held in (tuning.folds[task] == fold for fold in range(2)):
            fit = layer(x[task], y[task], mask=mask[task] & ~held[:, None])
            errors[task, held] = (fit(x[task]) - y[task])[held].detach().square()
    assert tuning.loss == pytest.approx(((errors * mask).sum(1) / mask.sum(1)).mean().item())
    assert tuning.loss < tuning.history[0]


def test_a_bound_is_learned_and_what_is_fixed_stays():
    x, y = sample(lambda x: 1000 * (2 * x).clamp_max(1), noise=20)
    ceiling = nn.Parameter(torch.tensor(600.0))
    layer = Layer([ks.Bounded(upper=ceiling)], learn=False, solver="torch")
    with torch.no_grad():
        tune(layer, x, y, folds=2)
    assert 980 < ceiling < 1020
    assert layer.ridge.theta == 0 and layer.kernel.bandwidth.theta == 0
    assert len(tune(Layer(learn=False), x, y).history) == 1


def test_many_parameters_do_not_overfit():
    x = torch.rand(2060, 8, dtype=torch.float64)
    truth = (5 * x[:, 0]).sin() + x[:, 1]
    y = truth + 0.4 * torch.randn(2060)
    layer = Layer(kernel=ks.Additive(8), domain=ks.Box(0, 1))
    untuned = copy.deepcopy(layer)
    tune(layer, x[:60], y[:60])
    errors = [(m(x[:60], y[:60])(x[60:]) - truth[60:]).square().mean() for m in (layer, untuned)]
    assert errors[0] < 0.9 * errors[1]


@dataclass(frozen=True)
class Flaky(ks.TorchSolver):
    """Fails at every third call."""

    calls: list = field(default_factory=list)

    def run(self, program, guess):
        self.calls.append(None)
        if len(self.calls) % 3 == 1:
            raise ks.SolverError("No answer.")
        return super().run(program, guess)


def test_failed_trials_are_skipped():
    x, y = sample(lambda x: (9 * x).sin())
    tuning = tune(Layer(solver=Flaky()), x, y)
    assert math.inf in tuning.history[1:]
    assert tuning.loss < 1.05 * tune(Layer(), x, y).loss


@pytest.mark.parametrize("on_failure", ["raise", "mask"])
def test_if_every_trial_fails_the_error_is_raised_and_the_layer_is_as_it_was(on_failure):
    shapes = [ks.Bounded(lower=1), ks.Bounded(upper=0)]
    layer = Layer(shapes, on_failure=on_failure, solver="torch")
    with pytest.raises(ks.InfeasibleError):
        tune(layer, *sample(rows=6), folds=2)
    assert not any(p.any() for p in layer.parameters())


def test_constant_y_and_two_rows():
    x = torch.linspace(0, 1, 10)
    assert tune(Layer([ks.Increasing()], solver="torch"), x, 0 * x + 3).loss < 1e-12
    assert tune(Layer(), x[:2], torch.tensor([0.0, 1.0])).loss == pytest.approx(1)


def test_bad_arguments_are_named():
    x, y = sample()
    for error, words, options in (
        (ValueError, "folds", {"folds": 1}),
        (ValueError, "folds", {"folds": "five"}),
        (ValueError, "no split", {"folds": iter([])}),
        (ValueError, "GroupKFold", {"groups": x}),
        (ValueError, "steps", {"steps": 0.5}),
        (TypeError, "validation", {"validation": x}),
        (ValueError, "as many inputs", {"validation": (torch.rand(40, 2), y)}),
        (ValueError, "validation set counts", {"validation": (x, y, 0 * y)}),
        (ValueError, "two samples", {"mask": x == x[0]}),
    ):
        with pytest.raises(error, match=words):
            tune(Layer(), x, y, **options)
    with pytest.raises(TypeError, match="ShapeConstrainedRegression"):
        tune(nn.Linear(1, 1), x, y)


def test_the_progress_bar_shows_the_loss(capsys):
    ks.tune(Layer(), *sample(), steps=0)
    assert "loss=" in capsys.readouterr().err


def test_the_descent_follows_a_curved_valley_past_failures():
    values = []

    def rosenbrock(point):
        a, b = point
        values.append(math.inf if b < -0.1 else (1 - a) ** 2 + 10 * (b - a * a) ** 2)
        return values[-1], lambda: np.array([2 * a - 2 - 40 * a * (b - a * a), 20 * (b - a * a)])

    descend(rosenbrock, np.array([-1.0, 1.0]), np.array([[-5.0], [5.0]]), 1e-9, 60)
    assert min(values) < 1e-7

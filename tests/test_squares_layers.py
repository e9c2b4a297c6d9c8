"""The sum-of-squares layers as parts of a PyTorch model."""

import copy
import io
import pickle
import runpy
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

import torchksos as ks

LAYERS = {
    "ksos": (
        lambda **options: ks.ShapeConstrainedRegression(
            [ks.Increasing()], method=ks.KSoS(12), domain=ks.Box(0, 1), **options
        ),
        lambda layer, x, y: ((fit := layer(x, y)), fit(x) + fit.squares[0](x)),
    ),
    "minimum": (ks.GlobalMinimum, lambda layer, x, y: ((m := layer(x, y)), m.value + m.point)),
    "transport": (
        lambda **options: ks.OptimalTransport(learn=True, **options),
        lambda layer, x, y: ((result := layer(x, y)), result.cost + result.map(x) + result.u(x)),
    ),
    "regression": (
        lambda **options: ks.SumOfSquaresRegression(centres=6, **options),
        lambda layer, x, y: ((fit := layer(x, y)), fit(x)),
    ),
    "density": (
        lambda **options: ks.SumOfSquaresDensity(centres=6, **options),
        lambda layer, x, y: ((fit := layer(y)), fit(x)),
    ),
}


class Model(nn.Module):
    def __init__(self, kind, solver="torch", **options):
        super().__init__()
        self.kind, self.layer = kind, LAYERS[kind][0](solver=solver, **options)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return LAYERS[self.kind][1](self.layer, x, self.gain * (x - 0.3).square())[1]


@pytest.mark.parametrize("kind", LAYERS)
def test_layer_trains_copies_loads_and_compiles(kind, device):
    model, x = Model(kind).to(device), torch.linspace(0, 1, 15, device=device)
    model(x).sum().backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())
    torch.optim.Adam(model.parameters(), lr=0.05).step()
    expected = model(x).detach()
    assert expected.dtype == torch.float32

    saved, restored = io.BytesIO(), Model(kind).to(device)
    torch.save(model.state_dict(), saved)
    restored.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), restored]
    for model_copy in (
        *copies,
        copy.deepcopy(model).float(),
        torch.compile(model, backend="eager"),
    ):
        torch.testing.assert_close(model_copy(x), expected)
    for context in (
        torch.no_grad(),
        torch.inference_mode(),
        torch.autocast(device, torch.bfloat16),
    ):
        with context:
            torch.testing.assert_close(model(x), expected)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(model(x).sum(), model.gain, create_graph=True)


@pytest.mark.parametrize("kind", LAYERS)
def test_failures_raise_or_are_masked(kind):
    x, one_step_solver = torch.linspace(0, 1, 15), ks.TorchSolver(max_iterations=1)
    with pytest.raises(ks.SolverError):
        Model(kind, one_step_solver)(x)
    model = Model(kind, one_step_solver, on_failure="mask")
    result, values = LAYERS[kind][1](model.layer, x, model.gain * x)
    assert not result.ok
    assert values.isfinite().all()
    assert torch.autograd.grad(values.sum(), model.gain)[0] == 0


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("theta", [-30.0, 30.0])
def test_extreme_parameters_are_clamped(kind, theta):
    model, x = Model(kind), torch.linspace(0, 1, 15)
    for parameter in model.layer.parameters():
        parameter.data.fill_(theta)
        assert model(x).isfinite().all()
        parameter.data.zero_()


@pytest.mark.parametrize("kind", ["minimum", "transport", "regression", "density"])
def test_tables_are_matched_by_label_also_after_pickling(kind):
    x = torch.rand(30, 2, dtype=torch.float64) * torch.tensor([1, 5])
    table, y = pd.DataFrame(x.numpy(), columns=["a", "b"]), x.square().sum(1)
    layer = LAYERS[kind][0]()

    def fit_function(x, other):
        if kind == "transport":
            return layer(x, other).detach().map
        result = layer(x) if kind == "density" else layer(x, y)
        return (result.excess if kind == "minimum" else result).detach()

    function = pickle.loads(pickle.dumps(fit_function(table, 2 * table[["b", "a"]])))
    torch.testing.assert_close(function(table[["b", "a"]]), fit_function(x, 2 * x)(x))
    with pytest.raises(ValueError, match=r"\['b'\] missing"):
        function(table.rename(columns={"b": "c"}))


@pytest.mark.parametrize(
    ("name", "size", "check"),
    [
        ("global_minimum", "--samples=50", lambda search: search.value < -1.0316),
        ("optimal_transport", "--steps=3", lambda costs: costs[-1] < costs[0] / 5),
        ("sum_of_squares", "--rows=200", lambda mass: abs(mass - 1) < 1e-6),
    ],
)
def test_example(name, size, check, tmp_path):
    script = runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))
    assert check(script["main"]([size, f"--output={tmp_path / 'picture.png'}"]))
    assert (tmp_path / "picture.png").stat().st_size > 10_000

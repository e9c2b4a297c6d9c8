import copy

import pytest
import torch
from torch import nn

import torchksos as ks
from torchksos.layers import fixed_program
from torchksos.layers.projection import Projection

UNIT = ks.Box(-1, 1)
GRID = torch.linspace(-1, 1, 401, dtype=torch.float64)


def build_function(constraints, domain=UNIT, **options):
    return ks.ShapeConstrainedFunction(constraints, domain, solver="torch", **options)


def randomise_theta(layer, size=1.0):
    with torch.no_grad():
        layer.theta.normal_(0, size)
    return layer


def train_function(layer, target, steps, x=GRID[::8]):
    optimiser = torch.optim.Adam(layer.parameters(), betas=(0.7, 0.8))
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = 0.2 * (1 - step / steps)
        optimiser.zero_grad()
        loss = (layer(x) - target(x)).square().mean()
        loss.backward()
        optimiser.step()
    return loss.item()


@pytest.fixture
def solves(monkeypatch):
    calls, solve = [], Projection._solve

    def count_solve(*args, **kwargs):
        calls.append(1)
        return solve(*args, **kwargs)

    monkeypatch.setattr(Projection, "_solve", count_solve)
    return calls


@pytest.mark.parametrize("constraints", [[], [ks.Increasing()], [ks.Increasing(), ks.Convex()]])
def test_starts_near_the_identity(constraints):
    layer = ks.ShapeConstrainedFunction(constraints, domain=ks.Box(100, 300))
    x = 200 + 100 * GRID
    torch.testing.assert_close(layer(x), x, atol=1.0, rtol=0)


def test_starts_from_initial_functions():
    layer = build_function(
        [ks.Increasing()], channels=2, initial=lambda x: torch.cat([x**3, -x], 1).T
    )
    values = layer(GRID[:, None].expand(-1, 2))
    torch.testing.assert_close(values, torch.stack([GRID**3, 0 * GRID], 1), atol=5e-3, rtol=0)


def test_shape_holds_for_any_parameters(device):
    upper = torch.tensor([0.2, 0.5, 1.0])
    layer = randomise_theta(
        build_function([ks.Increasing(), ks.Bounded(0, upper)], channels=3), 4.0
    ).to(device)
    values = layer(3 * GRID[:, None].expand(-1, 3).to(device)).cpu()
    assert values.diff(dim=0).min() > -1e-9
    assert (values >= 0).all() and (values <= upper).all()
    assert layer.fit().certify().holds


def test_channels_are_independent():
    layer, x = randomise_theta(build_function([ks.Increasing()], channels=3)), torch.randn(3, 3, 3)
    values = layer(x)
    assert values.shape == x.shape and values.dtype == torch.float32
    alone = build_function([ks.Increasing()])
    alone.theta.data = layer.theta.data[1:2]
    torch.testing.assert_close(alone(x[..., 1]), values[..., 1])
    values[..., 1].sum().backward()
    assert layer.theta.grad[1].any() and not layer.theta.grad[[0, 2]].any()


@pytest.mark.parametrize("inputs", [2, 5])
def test_several_inputs(inputs):
    constraints = [ks.Increasing(0), ks.Decreasing(1)]
    layer = randomise_theta(
        build_function(constraints, ks.Box([0] * inputs, 1), channels=2, knots=25)
    )
    x, step = 2 * torch.rand(4, 50, inputs).double() - 0.5, 0.05 * torch.eye(inputs).double()
    with torch.no_grad():
        assert layer(x).shape == (4, 50, 2)
        assert (layer(x + step[0]) - layer(x)).min() > -1e-9
        assert (layer(x + step[1]) - layer(x)).max() < 1e-9
        assert layer.fit().certify().holds
    layer(x).square().sum().backward()
    assert layer.theta.grad.isfinite().all() and layer.theta.grad.any()


def test_a_flat_function_learns_and_reaches_the_constrained_optimum():
    layer = build_function([ks.Increasing()])
    layer.theta.data = -2 * layer.knots.T.float()
    assert layer(GRID).std() < 1e-4
    # The best increasing fit to |x| is the constant c = √2 - 1 up to x = c, and x beyond.
    train_function(layer, torch.abs, 45)
    torch.testing.assert_close(layer(GRID), GRID.clamp_min(2**0.5 - 1), atol=0.05, rtol=0)


def test_a_saturated_function_learns():
    layer = build_function([ks.Bounded(0, 1)], ks.Box(2, 4))
    layer.theta.data += 0.5
    assert train_function(layer, lambda x: x / 4 - 0.3, 40, GRID[::8] + 3) < 1e-3


def test_noisy_steps_keep_the_slope_at_edges_without_data():
    layer = build_function([ks.Increasing()])
    optimiser = torch.optim.Adam(layer.parameters(), 0.02)
    for x in 0.6 * (2 * torch.rand(30, 32) - 1):
        optimiser.zero_grad()
        (layer(x) - x - 0.1 * torch.randn(32)).square().mean().backward()
        optimiser.step()
    assert (layer.fit().derivative([-1.0, 1.0]) - 1).abs().max() < 0.7


@pytest.mark.parametrize(("surrogate", "size"), [(False, 1.0), (True, 0.01)])
def test_true_gradient(surrogate, size):
    """Without the surrogate it is always the true one; with it, while nothing binds."""
    layer = build_function([ks.Increasing()], surrogate=surrogate, method=ks.SOC(cells=16)).double()
    randomise_theta(layer, size)
    x, direction = 1.2 * GRID, torch.randn_like(layer.theta)

    def compute_loss():
        return (layer(x) - x.cos()).square().mean()

    compute_loss().backward()
    layer.theta.data += 1e-6 * direction
    above = compute_loss()
    layer.theta.data -= 2e-6 * direction
    expected = (above - compute_loss()).item() / 2e-6
    assert (layer.theta.grad * direction).sum().item() == pytest.approx(expected, rel=1e-3)


def test_a_learned_bound_has_its_true_gradient():
    upper = nn.Parameter(torch.tensor(0.3, dtype=torch.float64))
    layer = build_function([ks.Bounded(upper=upper)], method=ks.SOC(cells=16))
    layer.theta.data += 0.2
    layer(GRID).mean().backward()
    with torch.no_grad():
        before = layer(GRID).mean()
        upper += 1e-6
        expected = (layer(GRID).mean() - before).item() / 1e-6
    assert upper.grad.item() == pytest.approx(expected, rel=1e-3)


EDITS = {
    "in place": lambda layer: layer.theta.add_(0.1),
    "data in place": lambda layer: layer.theta.data.add_(0.1),
    "data replaced": lambda layer: setattr(layer.theta, "data", layer.theta.data + 0.1),
    "bound": lambda layer: layer.regression.constraints[0].upper.sub_(0.2),
    "rounding": lambda layer: layer.to(torch.bfloat16),
    "state": lambda layer: layer.load_state_dict({**layer.state_dict(), "theta": layer.theta / 2}),
}


@pytest.mark.parametrize("edit", EDITS)
def test_without_gradients_it_solves_once_per_change(edit, solves):
    layer = randomise_theta(build_function([ks.Bounded(upper=torch.tensor(0.5))]))
    solves.clear()
    with torch.inference_mode():
        first = layer(GRID)
    with torch.no_grad():
        assert layer(GRID).equal(first) and len(solves) == 1
        EDITS[edit](layer)
        second = layer(GRID)
        assert layer(GRID).equal(second) and len(solves) == 2
    assert not second.equal(first)
    torch.testing.assert_close(layer(GRID), second, atol=1e-6, rtol=0)


def test_a_frozen_function_solves_once_and_passes_gradients(solves):
    layer = build_function([ks.Increasing()]).requires_grad_(False)
    solves.clear()
    with torch.inference_mode():
        layer(GRID)
    for _ in range(2):
        x = (2 * GRID).requires_grad_()
        layer(x).sum().backward()
        torch.testing.assert_close(x.grad, torch.ones_like(x), atol=0.1, rtol=0)
    assert len(solves) == 1


@pytest.mark.parametrize("options", [{}, {"surrogate": False}, {"kernel": ks.Gaussian(0.3)}])
def test_accumulated_gradient_equals_one_batch_from_one_solve(options, solves):
    layer = randomise_theta(build_function([ks.Increasing()], channels=2, **options), 2.0).double()
    x, y = torch.randn(2, 64, 2, dtype=torch.float64)
    parameters = list(layer.parameters())

    def compute_loss(index):
        return (layer(x[index]) + 0.1 * layer.derivative(x[index]) - y[index]).square().mean()

    solves.clear()
    expected = torch.autograd.grad(compute_loss(slice(None)), parameters)
    for loss in [compute_loss(index) / 4 for index in torch.arange(64).chunk(4)]:
        loss.backward()
    # Large terms cancel in a bandwidth's gradient, which leaves about five digits.
    tolerance = 1e-4 if "kernel" in options else 1e-6
    torch.testing.assert_close([p.grad for p in parameters], expected, rtol=tolerance, atol=1e-9)
    assert len(solves) == 1


@pytest.mark.parametrize("size", [1.0, 1e4])
@pytest.mark.parametrize("domain", [UNIT, ks.Box([-1, -1], 1)])
def test_fixed_program_equals_a_regression_whatever_came_before(domain, size):
    constraints = [ks.Increasing(0), ks.Concave(0)]
    layer = build_function(constraints, domain, channels=2, knots=25)
    x = 2 * torch.rand(200, 2, dtype=torch.float64) - 1
    for _ in range(3):
        values = randomise_theta(layer, size)(x)
    assert layer.fit().certify().holds
    torch.testing.assert_close(copy.deepcopy(layer)(x), values, atol=1e-7 * size, rtol=0)
    layer.surrogate = False
    torch.testing.assert_close(layer(x), values, atol=1e-2 * size, rtol=0)


def test_channel_past_the_norm_bound_takes_the_general_solve(monkeypatch):
    layer = randomise_theta(build_function([ks.Increasing()], channels=3))
    layer.theta.data[0] = 0
    x = GRID[:, None].expand(-1, 3)
    expected = copy.deepcopy(layer)(x)
    norms = layer.fit().norm / layer.unit[:, 0]
    monkeypatch.setattr(fixed_program, "NORM_BOUND", norms.mean().item())
    layer = copy.deepcopy(layer)
    # The general solve also polishes the contacts, which the fixed program's rows overestimate.
    torch.testing.assert_close(layer(x), expected, atol=1e-2, rtol=0)
    assert layer.fit().certify().holds and not layer(x).allclose(expected, rtol=0, atol=1e-7)


def test_recovers_after_long_pressure_on_a_bound():
    layer = build_function([ks.Bounded(-1, 1)])
    train_function(layer, lambda x: 3 + 0 * x, 60)
    assert train_function(layer, lambda x: x / 2, 40) < 1e-3


def test_bounds_outside_the_state_dict_are_not_cached():
    layer = build_function([ks.Bounded(upper=0.5)])
    assert layer(GRID).max() > 0.4
    layer.regression.constraints[0].upper = 0.1
    assert layer(GRID).max() <= 0.1
    level = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    upper = ks.BoundedFunction(lambda x: level + 0 * x[..., 0], lambda order, *_: 1.0 - any(order))
    layer = build_function([ks.Bounded(upper=upper)])
    layer.theta.data += 0.2
    layer(GRID).mean().backward()
    level.data -= 0.3
    assert level.grad > 0.2 and layer(GRID).max() <= 0.2 + 1e-8


@pytest.mark.parametrize("kernel", [None, ks.Cauchy(0.5, learn=False), ks.Matern(learn=False)])
def test_large_queries_equal_the_kernel_expansion(kernel):
    layer = randomise_theta(build_function([ks.Increasing()], channels=3, kernel=kernel), 2.0)
    x = torch.randn(600, 3, dtype=torch.float64, requires_grad=True)
    fit, points = layer.fit(), x.T.unsqueeze(-1)
    torch.testing.assert_close(layer(x), fit(points).T, atol=1e-9, rtol=0)
    torch.testing.assert_close(layer.derivative(x), fit.derivative(points).T, atol=1e-8, rtol=0)
    (slope,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x)
    torch.testing.assert_close(curvature, fit.derivative(points, 2).T, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("domain", "width"), [(UNIT, 3), (ks.Box([-1, -1], 1), 2)])
def test_channel_axis(domain, width):
    first, last = (
        build_function([ks.Increasing(0)], domain, channels=3, knots=16, channel_axis=axis)
        for axis in (1, -1)
    )
    last.load_state_dict(randomise_theta(first).state_dict())
    x = torch.randn(2, width, 4, 5)
    for layer in (first, first.to_module()):
        torch.testing.assert_close(layer(x), last(x.movedim(1, -1)).movedim(-1, 1))
    with pytest.raises(ValueError, match=f"size {width} on axis 1"):
        first(torch.zeros(2, 7))


def test_exports_without_a_solver():
    layer = randomise_theta(build_function([ks.Increasing(), ks.Bounded(-0.8, 0.8)], channels=3))
    rows = ({0: torch.export.Dim("rows")},)
    exported = torch.export.export(layer.to_module(), (torch.randn(5, 3),), dynamic_shapes=rows)
    x = 2 * torch.randn(40, 3)
    torch.testing.assert_close(exported.module()(x), layer(x))
    with pytest.raises(ks.UnsupportedError, match="to_module"):
        torch.export.export(layer, (x,))


def test_bad_input():
    with pytest.raises(ValueError, match="finite Box"):
        ks.ShapeConstrainedFunction([ks.Increasing()])
    with pytest.raises(ValueError, match="channels must be"):
        build_function([], channels=0)
    with pytest.raises(ValueError, match="channels=2"):
        build_function([ks.Bounded(upper=torch.ones(3))], channels=2)
    with pytest.raises(ks.InfeasibleError):
        build_function([ks.Increasing(min_slope=1), ks.Bounded(0, 1)])
    layer = build_function([], channels=2)
    with pytest.raises(ValueError, match=r"\(\.\.\., 2\)"):
        layer(torch.zeros(4, 3))
    assert layer(torch.zeros(0, 2)).shape == (0, 2)
    layer.theta.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="theta has become NaN"):
        layer(torch.zeros(2))

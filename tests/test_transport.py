"""OptimalTransport against closed forms, plain cvxpy and central differences."""

import cvxpy as cp
import ot
import pytest
import torch

import torchksos as ks

MATRIX = torch.tensor([[1.5, 0.4], [0.4, 0.7]], dtype=torch.float64)
SHAPE = torch.tensor([[1.0, 0.0], [0.6, 0.8]], dtype=torch.float64)


def sample_gaussians(count):
    """Samples of two Gaussians, between which the map is `x ↦ x @ MATRIX + 1`."""
    x, other = torch.randn(2, count, 2, dtype=torch.float64) @ SHAPE
    return x, other @ MATRIX + 1


def test_cost_and_map_approach_the_closed_form(device):
    exact = (SHAPE @ (MATRIX - torch.eye(2))).square().sum() + 2
    errors = []
    for count in (50, 50_000):
        x, y = (
            torch.stack(side).to(device)
            for side in zip(*(sample_gaussians(count) for _ in range(3)))
        )
        transport = ks.OptimalTransport()(x, y)
        errors.append((transport.cost.cpu() - exact).abs().mean())
    assert errors[1] < min(errors[0] / 5, 0.01 * exact)
    x, y = x[0, :500], x[0, :500] @ MATRIX.to(device) + 1
    assert (transport.map(x) - y).square().mean() < 0.01 * y.var()
    assert (transport.inverse_map(y) - x).square().mean() < 0.01 * x.var()


def test_a_curved_map_with_one_input():
    x = (torch.arange(2000, dtype=torch.float64) + 0.5) / 1000 - 1
    y = x + 0.5 * x**3 + 0.2 * x**2
    transport = ks.OptimalTransport()(x, y)
    assert transport.cost.item() == pytest.approx((x - y).square().mean().item(), rel=0.05)
    assert (transport.map(x)[:, 0] - y).square().mean() < 1e-3


def test_potentials_give_the_cost_and_the_map():
    x, y = sample_gaussians(300)
    transport = ks.OptimalTransport(60)(x, y)
    query = x.clone().requires_grad_()
    torch.testing.assert_close(transport.u(x).mean() + transport.v(y).mean(), transport.cost)
    (gradient,) = torch.autograd.grad(transport.u(query).sum(), query)
    torch.testing.assert_close(transport.map(x), x - gradient / 2)


@pytest.mark.parametrize("solver", ["torch", "cvxpylayers"])
def test_program_matches_plain_cvxpy(solver, monkeypatch):
    layer, calls = ks.OptimalTransport(12, ridge=0.02, trace_penalty=0.01, solver=solver), []
    solve = type(layer.solver).solve

    def record_solve(self, program):
        calls.append((program, solve(self, program)))
        return calls[-1][1]

    monkeypatch.setattr(type(layer.solver), "solve", record_solve)
    layer(torch.randn(50), torch.rand(60))
    program, solution = calls[-1]
    rows, features = program.blocks[0].rows, program.blocks[0].parameters[0][0, 0].numpy()
    z, operator = (
        cp.Variable(rows.matrix.shape[-1]),
        cp.Variable((features.shape[1],) * 2, PSD=True),
    )
    slack = rows.matrix[0, 0].numpy() @ z + rows.offset[0, 0].numpy()
    cost = -z[0] + 0.02 * cp.sum_squares(z[1:]) + 0.01 * cp.trace(operator)
    problem = cp.Problem(cp.Minimize(cost), [slack == cp.diag(features @ operator @ features.T)])
    assert solution.objective.item() == pytest.approx(problem.solve(cp.CLARABEL), rel=1e-4)


@pytest.mark.parametrize(("solver", "points", "inputs"), [("torch", 80, 2), ("cvxpylayers", 15, 1)])
@pytest.mark.parametrize("varied", ["x", "y", "bandwidth", "square", "ridge", "penalty"])
def test_gradient_matches_central_differences(varied, solver, points, inputs):
    x, y = (sample[:, :inputs] for sample in sample_gaussians(40))
    direction = torch.randn_like(x)

    def compute_loss(shift):
        def perturb(name, value):
            return value * (1 + shift * (name == varied))

        layer = ks.OptimalTransport(
            points,
            kernel=ks.Gaussian(perturb("bandwidth", 1.5) if varied == "bandwidth" else None),
            square_kernel=ks.Gaussian(perturb("square", 1.5) if varied == "square" else None),
            ridge=perturb("ridge", 0.01),
            trace_penalty=perturb("penalty", 0.01),
            solver=solver,
        )
        transport = layer(
            x + (perturb("x", 1) - 1) * direction, y + (perturb("y", 1) - 1) * direction
        )
        return transport.cost + transport.map(x).sin().mean()

    shift = torch.zeros((), dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(compute_loss(shift), shift)
    expected = (compute_loss(shift + 1e-5) - compute_loss(shift - 1e-5)) / 2e-5
    assert gradient.item() == pytest.approx(expected.item(), rel=1e-3)


def test_training_on_the_cost_matches_the_moments():
    x, y = torch.randn(100, 1), 3 + 2 * torch.randn(100, 1)
    model, layer = torch.nn.Linear(1, 1), ks.OptimalTransport(30, solver="torch")
    optimiser = torch.optim.SGD(model.parameters(), lr=0.4)
    for _ in range(8):
        optimiser.zero_grad()
        layer(model(x), y).cost.backward()
        optimiser.step()
    assert model(x).mean().item() == pytest.approx(y.mean().item(), abs=0.02)
    assert model(x).std().item() == pytest.approx(y.std().item(), rel=0.05)


def test_degenerate_samples():
    x = sample_gaussians(100)[0].requires_grad_()
    layer = ks.OptimalTransport(60)
    to_point = layer(x, torch.ones(1, 2)).cost
    assert to_point.item() == pytest.approx((x - 1).square().sum(1).mean().item(), rel=1e-3)
    flat = layer(x * x.new_tensor([1, 0]), x * x.new_tensor([2, 0])).cost
    assert flat.item() == pytest.approx(x[:, 0].square().mean().item(), rel=0.05)
    itself = layer(x, x).cost
    assert itself.abs() < 0.01 * (2 * x.var(0).sum())
    assert torch.autograd.grad(to_point + flat + itself, x)[0].abs().max() < 1


def test_custom_cost():
    x = torch.linspace(0, 1, 500, dtype=torch.float64)
    transport = ks.OptimalTransport(cost=lambda a, b: (a - b).cosh().sum(-1))(x, 2 * x)
    assert transport.cost.item() == pytest.approx(x.cosh().mean().item(), rel=0.01)
    with pytest.raises(ks.UnsupportedError, match="default cost"):
        transport.map(x)


def sample_ring(phase, count):
    angles = 2 * torch.pi * (torch.arange(count, dtype=torch.float64) % 8 + phase) / 8
    return 4 * torch.stack([angles.cos(), angles.sin()], 1) + 0.2 * torch.randn(count, 2)


def compute_exact_cost(x, y):
    return ot.emd2([], [], ot.dist(x.numpy(), y.numpy()))


def test_multimodal_cost_matches_pot_in_any_batch(device):
    x, y = sample_ring(0, 240), sample_ring(0.5, 240)
    x, y = (torch.stack(side).to(device) for side in zip((x, y), sample_gaussians(240)))
    costs = ks.OptimalTransport(120)(x, y).cost
    assert costs[0].item() == pytest.approx(compute_exact_cost(x[0].cpu(), y[0].cpu()), rel=0.1)
    expected = torch.stack([ks.OptimalTransport(120)(*pair).cost for pair in zip(x, y)])
    torch.testing.assert_close(costs, expected, atol=0, rtol=1e-5)


def test_gradient_around_the_discrete_plan_matches_central_differences():
    x, y = sample_ring(0, 160), sample_ring(0.5, 128)
    direction, layer = torch.randn_like(x), ks.OptimalTransport(90)
    (gradient,) = torch.autograd.grad(layer(x.requires_grad_(), y).cost, x)
    with torch.no_grad():
        difference = layer(x + 1e-6 * direction, y).cost - layer(x - 1e-6 * direction, y).cost
    assert (gradient * direction).sum().item() == pytest.approx(difference.item() / 2e-6, rel=1e-3)


def test_estimate_that_contradicts_the_discrete_plan_raises_or_is_masked():
    x = torch.linspace(-1, 1, 300, dtype=torch.float64)
    y = 0.1 * x + 0.55 * x.sign()
    with pytest.raises(ks.EstimateError, match="exact cost between subsamples"):
        ks.OptimalTransport(60, ridge=1e4)(x, y)
    transport = ks.OptimalTransport(60, ridge=1e4, on_failure="mask")(x, y)
    assert not transport.ok
    assert transport.cost == 0


def test_invalid_input_raises():
    x, y = sample_gaussians(20)
    with pytest.raises(ks.UnboundedError, match="ridge"):
        ks.OptimalTransport(ridge=0.0)(x, y)
    with pytest.raises(ks.UnboundedError, match="more points"):
        ks.OptimalTransport(10)(x, y)
    with pytest.raises(ks.TooLargeError, match="1,500"):
        ks.OptimalTransport(10**5)
    with pytest.raises(ks.TooLargeError, match="16 inputs"):
        ks.OptimalTransport()(torch.rand(9, 100), torch.rand(9, 100))
    with pytest.raises(ValueError, match="but y has 1"):
        ks.OptimalTransport()(x, y[:, :1])

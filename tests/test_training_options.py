"""`on_failure="mask"`, warm starts, and starts from which a true gradient would not recover."""

import math

import pytest
import torch

import torchksos as ks


def tasks(device="cpu"):
    x = torch.rand(3, 15, 1, dtype=torch.float64, device=device)
    return x, (4 * x[..., 0]).sin() + 0.1 * torch.randn_like(x[..., 0])


@pytest.mark.parametrize("solver", ["torch", "cvxpylayers"])
def test_a_failed_task_is_masked_and_leaves_the_others_alone(solver, device):
    layer = ks.ShapeConstrainedRegression(
        [ks.Increasing(), ks.NonNegative()], domain=ks.Box(0, 1), solver=solver, on_failure="mask"
    ).to(device)
    x, y = tasks(device)
    upper = y.new_tensor([0.7, -1.0, 0.6])
    query = torch.linspace(-0.5, 1.5, 21).to(y).expand(3, -1).unsqueeze(-1)
    leaves = [tensor.clone().requires_grad_() for tensor in (x, y, upper, query)]

    def run(index):
        x, y, upper, query = (leaf[index] for leaf in leaves)
        fit = layer(x, y, constraints=ks.Bounded(upper=upper))
        loss = fit(query).square().sum() + fit.objective.sum() + fit.norm.sum()
        return fit, fit(query), torch.autograd.grad(loss, [*leaves, *layer.parameters()])

    fit, values, gradients = run([0, 1, 2])
    assert fit.ok.tolist() == [True, False, True] and values.isfinite().all()
    assert [type(error) for error in fit.errors] == [ks.InfeasibleError]
    assert not fit.certify().holds and fit[fit.ok].certify().holds
    assert not any(gradient[1].any() for gradient in gradients[: len(leaves)])
    _, expected, expected_gradients = run([0, 2])
    torch.testing.assert_close(values[[0, 2]], expected, atol=1e-6, rtol=0)
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-5, rtol=1e-3)
    assert not any(gradient.any() for gradient in run([1])[2])


def test_warm_starts_save_steps_and_keep_the_answer():
    # Under the squared loss an active-set start is better still, and leaves nothing to save.
    options = {"domain": ks.Box(0, 1), "solver": "torch", "loss": ks.Huber(0.3)}
    cold = ks.ShapeConstrainedRegression([ks.Increasing()], **options)
    warm = ks.ShapeConstrainedRegression([ks.Increasing()], warm_start=True, **options)
    x, y = tasks()
    plan, query, saved = cold(x, y).plan, torch.linspace(0, 1, 30).double(), 0
    # The last task has nothing in common with the one before it.
    for target in (y, y + 1e-3 * torch.randn_like(y), y + 2e-3 * torch.randn_like(y), -5 * y):
        target = target.clone().requires_grad_()
        fits = [layer(x, target, plan=plan) for layer in (cold, warm)]
        torch.testing.assert_close(fits[1](query), fits[0](query), atol=1e-7, rtol=0)
        gradients = [torch.autograd.grad(fit(query).square().sum(), target) for fit in fits]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
        saved += fits[0].status.iterations - fits[1].status.iterations
    assert saved > 0


@pytest.mark.parametrize(("constraint", "sign"), [(ks.Increasing, 1), (ks.Decreasing, -1)])
def test_encoder_that_starts_reversed_learns(constraint, sign):
    x = torch.randn(2, 60, 1)
    y, weight = sign * x[..., 0].tanh(), torch.tensor(-0.3, requires_grad=True)
    optimiser = torch.optim.Adam([weight], 0.1)

    def compute_loss(**options):
        layer = ks.ShapeConstrainedRegression([constraint()], domain=ks.Box(0, 1), **options)
        codes = (weight * x).sigmoid()
        return (layer(codes[0], y[0])(codes[1]) - y[1]).square().mean()

    assert torch.autograd.grad(compute_loss(surrogate=False), weight)[0].abs() < 1e-4
    for _ in range(12):
        optimiser.zero_grad()
        compute_loss().backward()
        optimiser.step()
    assert compute_loss() < 0.01
    # A fit that is not flat has its true gradient.
    gradients = [torch.autograd.grad(compute_loss(surrogate=s), weight) for s in (True, False)]
    torch.testing.assert_close(*gradients, atol=0, rtol=0)


def build_bandwidth_task(bandwidth):
    """A layer whose learned bandwidth has moved from 0.2 to this value, and its held-out loss."""
    x = torch.rand(2, 100, dtype=torch.float64)
    y = (9 * x - 4.5).tanh() + 0.1 * torch.randn_like(x)
    layer = ks.ShapeConstrainedRegression(
        [ks.Increasing()], kernel=ks.Gaussian(0.2), domain=ks.Box(0, 1), solver="torch"
    )
    layer.kernel.bandwidth.theta.data += math.log(bandwidth / 0.2)
    return layer, lambda: (layer(x[0], y[0])(x[1]) - y[1]).square().mean()


@pytest.mark.parametrize("name", ["Adam", "LBFGS"])
def test_bandwidth_of_100_ranges_recovers(name):
    layer, compute_loss = build_bandwidth_task(100.0)
    options = {"lr": 0.3} if name == "Adam" else {"line_search_fn": "strong_wolfe"}
    optimiser = getattr(torch.optim, name)(layer.parameters(), **options)

    def compute_gradient():
        optimiser.zero_grad()
        loss = compute_loss()
        loss.backward()
        return loss

    for _ in range(120 if name == "Adam" else 3):
        optimiser.step(compute_gradient)
    # The noise gives 0.01, and a straight line 0.1.
    assert compute_loss() < 0.02


@pytest.mark.parametrize("bandwidth", [1e-3, 1e4])
def test_bandwidth_past_its_limit_has_a_gradient(bandwidth):
    layer, _ = build_bandwidth_task(bandwidth)
    used = layer(torch.rand(20).double(), torch.rand(20).double()).bandwidth
    assert 0.8 / 64 < used < 1200
    assert torch.autograd.grad(used, layer.kernel.bandwidth.theta)[0] > 0.01 * used

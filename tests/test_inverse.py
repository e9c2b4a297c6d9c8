"""`inverse` and `to_transform` of the learnable functions."""

import pytest
import torch
import zuko
from torch.distributions import Normal, TransformedDistribution

import torchksos as ks

DOMAIN = ks.Box(-2, 2)


def build_function(constraints, **options):
    layer = ks.ShapeConstrainedFunction(constraints, DOMAIN, **options).double()
    layer.theta.data.normal_()
    return layer


def build_conditional():
    constraints = [ks.Increasing(min_slope=0.1)]
    return ks.ConditionalShapeConstrainedFunction(constraints, DOMAIN, 3, components=3).double()


@pytest.mark.parametrize("row_count", [5, 700])
@pytest.mark.parametrize("sign", [1, -1])
def test_round_trip_inside_and_outside_the_domain(sign, row_count, device):
    constraint = ks.Increasing(min_slope=0.05) if sign > 0 else ks.Decreasing(max_slope=-0.05)
    layer = build_function([constraint], channels=2, initial=lambda x: sign * x[:, 0]).to(device)
    x = 2 * torch.randn(row_count, 2, dtype=torch.float64, device=device)
    for module in (layer, layer.to_module()):
        torch.testing.assert_close(module.inverse(module(x)), x, atol=1e-9, rtol=0)


def test_flat_parts_and_bounds_round_trip_in_y():
    layer = build_function([ks.Increasing(), ks.Bounded(-1, 1)], initial=lambda x: x[:, 0].sin())
    y = layer(torch.linspace(-3, 3, 500, dtype=torch.float64))
    torch.testing.assert_close(layer(layer.inverse(y)), y, atol=1e-9, rtol=0)
    assert layer.inverse(torch.tensor([-1.01, 1.01, torch.nan])).isnan().all()


def test_inverse_has_the_derivatives_of_the_implicit_function():
    layer = build_function([ks.Increasing(min_slope=0.1)], surrogate=False)
    y = torch.tensor([-9.0, -0.7, 0.2, 1.1, 9.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(layer.to_module().inverse, y, atol=1e-4)
    assert torch.autograd.gradgradcheck(layer.to_module().inverse, y, atol=1e-3)
    # f(f⁻¹(y)) does not depend on theta, though f does.
    x = layer.inverse(y)
    (total,) = torch.autograd.grad(layer(x).sum(), layer.theta)
    (partial,) = torch.autograd.grad(layer(x.detach()).sum(), layer.theta)
    assert total.norm() < 1e-6 * partial.norm()


def test_conditional_round_trip_and_gradient():
    layer = build_conditional()
    context = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    x = 2 * torch.randn(2, 4, 6, dtype=torch.float64)
    torch.testing.assert_close(layer.inverse(layer(x, context), context), x, atol=1e-9, rtol=0)
    module = layer.to_module()
    assert torch.autograd.gradcheck(lambda c: module.inverse(x[0], c), context, fast_mode=True)


@pytest.mark.parametrize("direction", ["forward", "inverse"])
@pytest.mark.parametrize("conditional", [False, True])
def test_density_integrates_to_one(conditional, direction):
    if conditional:
        transform = build_conditional().to_transform(torch.randn(2, 3))
    else:
        transform = build_function([ks.Increasing(min_slope=0.2)]).to_transform()
    base = Normal(torch.zeros((), dtype=torch.float64), 1.0)
    flow = TransformedDistribution(base, transform if direction == "forward" else transform.inv)
    y = torch.linspace(-4.8, 4.8, 4001, dtype=torch.float64).sinh()
    with torch.no_grad():
        mass = torch.trapezoid(flow.log_prob(y).exp(), y)
    torch.testing.assert_close(mass, torch.ones_like(mass), atol=2e-4, rtol=0)


def test_transform_follows_training():
    layer = ks.ShapeConstrainedFunction([ks.Increasing(min_slope=0.01)], DOMAIN)
    flow = TransformedDistribution(Normal(0.0, 1.0), layer.to_transform().inv)
    samples = 0.3 * torch.randn(500) + torch.randint(2, (500,)) * 2 - 1
    optimiser = torch.optim.Adam(layer.parameters(), 0.03)
    for _ in range(40):
        optimiser.zero_grad()
        loss = -flow.log_prob(samples).mean()
        loss.backward()
        optimiser.step()
    # The mixture's entropy is 0.91, and the best normal density reaches 1.46.
    assert loss < 1.0


def test_autoregressive_zuko_flow():
    layer = build_conditional()
    transform = zuko.flows.MaskedAutoregressiveTransform(
        2, univariate=lambda context: layer.to_transform(context, pointwise=True), shapes=[(3,)]
    ).double()()
    x = torch.randn(2, dtype=torch.float64)
    y, log_determinant = transform.call_and_ladj(x)
    expected = torch.autograd.functional.jacobian(transform, x).logdet()
    torch.testing.assert_close(log_determinant, expected)
    torch.testing.assert_close(transform.inv(y), x, atol=1e-9, rtol=0)


@pytest.mark.parametrize("constraint", [ks.Convex(), ks.Increasing(region=ks.Box(0, 1))])
def test_non_monotone_function_has_no_inverse(constraint):
    layer = build_function([constraint])
    with pytest.raises(ks.UnsupportedError, match="Increasing"):
        layer.inverse(torch.zeros(3))
    with pytest.raises(ks.UnsupportedError, match="Increasing"):
        layer.to_module().to_transform()

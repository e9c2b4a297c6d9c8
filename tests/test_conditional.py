"""`ConditionalShapeConstrainedFunction`: the shape holds for every context."""

import pytest
import torch

import torchksos as ks

GRID = torch.linspace(0, 1, 201, dtype=torch.float64)


def build_layer(constraints, domain=None, **options):
    domain = domain or ks.Box(0, 1)
    layer = ks.ConditionalShapeConstrainedFunction(constraints, domain, 4, 3, **options)
    for parameter in layer.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return layer


def compute_slopes(values):
    return values.diff() / GRID.diff()


# The constraints, and quantities of the values on GRID that they make non-negative.
SHAPES = {
    "increasing": ([ks.Increasing()], lambda v: [v.diff()]),
    "least slope": ([ks.Increasing(min_slope=0.5)], lambda v: [compute_slopes(v) - 0.5]),
    "greatest slope": ([ks.Increasing(max_slope=1.0)], lambda v: [1 - compute_slopes(v), v.diff()]),
    "bounded": ([ks.Bounded(0.2, 0.7)], lambda v: [v - 0.2, 0.7 - v]),
    "convex": ([ks.Convex(), ks.NonNegative()], lambda v: [v, v.diff(n=2)]),
    "pinned": ([ks.Interpolates(0.0, 0.3)], lambda v: [-(v[:, 0] - 0.3).abs()]),
    "varying": ([ks.Bounded(ks.PolynomialFunction([0.0, 0.0, 1.0]))], lambda v: [v - GRID**2]),
}


@pytest.mark.parametrize("name", SHAPES)
def test_shape_holds_for_extreme_contexts(name, device):
    constraints, compute_margins = SHAPES[name]
    layer = build_layer(constraints).to(device)
    context = torch.randn(50, 4, device=device) * torch.logspace(-1, 2, 50, device=device)[:, None]
    values = layer(GRID.to(device).expand(50, -1), context).cpu()
    assert values.std(0).max() > 1e-2 and layer.fit().certify().holds
    assert min(margin.min() for margin in compute_margins(values)) > -1e-8 * values.abs().max()


def test_odd_kernel_gets_no_shift():
    layer = build_layer([ks.Increasing()], ks.Box(-1, 1), kernel=ks.Odd(ks.Gaussian(0.4)))
    context = torch.randn(5, 4)
    torch.testing.assert_close(layer(-GRID, context), -layer(GRID, context))


def test_leading_axes_broadcast():
    layer, context = build_layer([ks.Increasing()]), torch.randn(6, 4)
    x = 3 * torch.rand(2, 6, 5) - 1
    values = layer(x, context)
    assert values.shape == x.shape and values.dtype == torch.float32
    torch.testing.assert_close(values[1, 2], layer(x[1, 2], context[2]))
    torch.testing.assert_close(layer(x[0, 0], context), layer(x[0, :1].expand(6, -1), context))
    assert layer(x[0, :0], context[:0]).shape == (0, 5)


def test_two_inputs():
    layer = build_layer([ks.Convex(0), ks.Increasing(1)], ks.Box([0, 0], [1, 1]), knots=25)
    x, context = torch.rand(7, 30, 2, dtype=torch.float64, requires_grad=True), torch.randn(7, 4)
    values, slopes = layer(x, context), layer.derivative(x, context, (0, 1))
    assert values.shape == (7, 30)
    torch.testing.assert_close(torch.autograd.grad(values.sum(), x)[0][..., 1], slopes)
    assert slopes.min() > -1e-8 and layer.derivative(x, context, (2, 0)).min() > -1e-8
    torch.testing.assert_close(layer.to_module()(x, context), values)


def test_accumulated_gradient_equals_one_batch():
    layer = build_layer([ks.Increasing()]).double()
    layer.functions.theta.data.normal_()
    x, y, context = torch.rand(3, 32, 4, dtype=torch.float64)
    parameters = list(layer.parameters())
    expected = torch.autograd.grad((layer(x, context) - y).square().mean(), parameters)
    for index in torch.arange(32).chunk(4):
        ((layer(x[index], context[index]) - y[index]).square().mean() / 4).backward()
    torch.testing.assert_close([p.grad for p in parameters], expected, rtol=1e-6, atol=1e-9)


def test_learns_a_step_whose_position_depends_on_the_context():
    layer = ks.ConditionalShapeConstrainedFunction([ks.Increasing()], ks.Box(0, 1), 1)
    optimiser = torch.optim.Adam(layer.parameters(), 0.02)
    for _ in range(80):
        x, context = torch.rand(64, 8), 2 * torch.rand(64, 1) - 1
        loss = (layer(x, context) - (8 * x - 4 - 2 * context).tanh()).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    assert loss.sqrt() < 0.1


def test_components_stay_in_use_when_the_start_is_far_from_the_data():
    constraints = [ks.Convex(), ks.Decreasing(min_slope=-1), ks.Bounded(0, 1)]
    layer = ks.ConditionalShapeConstrainedFunction(constraints, ks.Box(0, 1), 1)
    optimiser = torch.optim.Adam(layer.parameters(), 0.01)
    for _ in range(100):
        x, context = torch.rand(64, 8), 2 * torch.rand(64, 1) - 1
        loss = (layer(x, context) - (0.2 + 0.15 * context) * (1 - x).square()).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    # One curve for all contexts has an RMSE of 0.039.
    assert loss.sqrt() < 0.015


def test_bad_input():
    with pytest.raises(ValueError, match="context_features must be"):
        ks.ConditionalShapeConstrainedFunction([], ks.Box(0, 1), 0)
    with pytest.raises(ValueError, match="same for all contexts"):
        build_layer([ks.Bounded(upper=torch.ones(3))])
    layer = build_layer([ks.Increasing()])
    for x, context in ((torch.rand(5, 2), torch.rand(5, 3)), (torch.rand(6, 2), torch.rand(5, 4))):
        with pytest.raises(ValueError, match=r"\(B, M\) and context \(B, 4\)"):
            layer(x, context)

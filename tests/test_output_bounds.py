"""Constant bounds hold exactly in the dtype of the result, stated or implied by pins."""

import pytest
import torch

import torchksos as ks

X = torch.linspace(0, 1, 40, dtype=torch.float64)
QUERY = torch.linspace(-2, 3, 1001, dtype=torch.float64)
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
LOW_PRECISION_DTYPES = DTYPES[1:]


def fit_curve(constraints, y, **options):
    return ks.ShapeConstrainedRegression(constraints, solver="torch", **options)(X.to(y), y)


@pytest.fixture(scope="module")
def random_bounds():
    generator = torch.Generator().manual_seed(0)
    scale = 10 ** torch.linspace(-4, 4, 24, dtype=torch.float64)
    lower = scale * (2 * torch.rand(24, generator=generator, dtype=torch.float64) - 1)
    upper = lower + scale
    y = lower[:, None] + scale[:, None] * (6 * X - 2.5)
    return lower, upper, fit_curve([ks.Increasing(), ks.Bounded(lower, upper)], y)


@pytest.mark.parametrize("dtype", DTYPES)
def test_bounds_hold_exactly_in_each_dtype(random_bounds, dtype):
    lower, upper, fit = random_bounds
    for predict in (fit, fit.to_module()):
        for x in (X, QUERY):
            values = predict(x.to(dtype))
            assert values.dtype == dtype
            assert (values.double().amin(1) >= lower).all()
            assert (values.double().amax(1) <= upper).all()


@pytest.mark.parametrize("dtype", LOW_PRECISION_DTYPES)
def test_a_bound_rounds_to_the_adjacent_number(dtype, device):
    fit = fit_curve([ks.Bounded(0.7)], 0 * X.to(device))
    least = fit(X.to(device, dtype)).min()
    assert least.item() >= 0.7
    assert least.nextafter(least - 1).item() < fit(X.to(device)).min().item()


@pytest.mark.parametrize("dtype", LOW_PRECISION_DTYPES)
def test_a_bound_on_a_region_holds_exactly_there(dtype):
    fit = fit_curve([ks.Bounded(0.7, region=ks.Box(0.5, 1))], 0 * X)
    x = X.to(dtype)
    assert fit(x[x >= 0.5]).double().min() >= 0.7 and fit(x[0]) < 0.69


def test_rounding_keeps_the_gradient():
    lower = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    fit_curve([ks.Bounded(lower)], 0 * X)(X.float()).mean().backward()
    assert lower.grad.item() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("shape", [ks.Increasing, ks.Decreasing])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_distribution_function_stays_in_the_unit_interval(shape, dtype):
    sign = 1 if shape is ks.Increasing else -1
    y = (sign * torch.tensor([[1.0], [6.0], [40.0]]) * (X - 0.4)).sigmoid()
    fit = fit_curve([shape(), ks.Interpolates([0.0, 1.0], [0.0, 1.0][::sign])], y)
    for x in (X, QUERY, 1e-9 * QUERY, 1 + 1e-9 * QUERY):
        values = fit(x.to(dtype))
        assert values.min() >= 0 and values.max() <= 1
    assert fit.derivative([-1.0, 2.0]).eq(0).all()


def test_other_pins_keep_the_tangent():
    pins = ks.Interpolates([0.0, 1.0], [0.0, 1.0])
    steep = fit_curve([ks.Increasing(min_slope=0.5), pins], X)
    assert steep(X).min() >= 0 and steep(X).max() <= 1
    assert steep(-1.0) < -0.4 and steep(2.0) > 1.4
    assert fit_curve([ks.Increasing(), ks.Interpolates(0.0, 0.0)], X)(-1.0) < -0.9
    assert fit_curve([ks.Increasing(), pins], X, outside="linear")(2.0) > 1.9

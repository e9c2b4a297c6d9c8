"""Properties of default fits on the kinds of input that people really have."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchksos as ks

Layer = ks.ShapeConstrainedRegression
quick = settings(max_examples=12, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 10**6)
losses = st.sampled_from([ks.Squared(), ks.Pinball(0.3)])


def wavy(seed, rows=41, inputs=1):
    generator = torch.Generator().manual_seed(seed)
    x = torch.rand(rows, inputs, generator=generator, dtype=torch.float64)
    noise = 0.1 * torch.randn(rows, generator=generator, dtype=torch.float64)
    return x, x.sum(1) + 0.4 * (8 * x[:, 0]).sin() + noise


def assert_increasing(fit, y):
    values = fit(fit.domain.points(2001 if fit.domain.inputs == 1 else 45**2)).detach()
    values = values.reshape(45, 45) if fit.domain.inputs == 2 and len(values) > 1 else values
    assert values.isfinite().all()
    assert (values.cummax(0)[0] - values).max() <= 1e-9 * y.double().abs().max().clamp_min(1e-9)
    assert fit.certify().holds


def assert_same(first, second, tolerance=1e-5):
    torch.testing.assert_close(first, second, atol=tolerance, rtol=0)


@quick
@given(
    seeds,
    st.sampled_from([(1.7e9, 86400.0), (0.0, 1e-9), (-3e-9, 1e-9), (0.0, 1e12)]),
    st.sampled_from([(0.0, 1e9), (1e9, 1.0), (0.0, 1e-12)]),
    losses,
)
def test_units_only_rescale_the_curve(seed, x_units, y_units, loss):
    x, y = wavy(seed)
    layer = Layer([ks.Increasing()], loss=loss)
    moved = x_units[0] + x_units[1] * x
    fit = layer(moved, y_units[0] + y_units[1] * y)
    assert_same((fit(moved) - y_units[0]) / y_units[1], layer(x, y)(x), 1e-4)
    assert fit.certify().holds


@quick
@given(seeds, st.sampled_from([1e7, 1e9, 1e15]))
def test_huber_ends_in_the_squared_and_the_absolute_loss_whatever_the_units(seed, unit):
    x, y = wavy(seed)

    def curve(loss, unit, ridge):
        # Fixed cells give every loss the same constraint rows.
        layer = Layer([ks.Increasing()], loss=loss, ridge=ridge, method=ks.SOC(cells=24))
        return layer(x, unit * y)(x) / unit

    assert_same(curve(ks.Huber(), 1 / unit, 1e-3), curve(ks.Squared(), 1, 1e-3), 1e-3)
    # Far beyond δ = 1 the cost is 2|e|, four times the median's pinball loss.
    assert_same(curve(ks.Huber(), unit, 4e-3 / unit), curve(ks.Pinball(), 1, 1e-3), 1e-2)


@settings(quick, max_examples=4)
@given(seeds, st.sampled_from([ks.Increasing(0), ks.Concave()]))
def test_columns_of_very_different_scale(seed, shape):
    x, y = wavy(seed, inputs=2)
    scaled = x * torch.tensor([1e-8, 1e7])
    assert_same(Layer([shape])(scaled, y)(scaled), Layer([shape])(x, y)(x), 1e-4)


@quick
@given(seeds, st.sampled_from([0.0, 1e-13, 1e-7]), st.sampled_from([ks.Gaussian, ks.Matern]))
def test_tied_and_nearly_tied_rows_in_any_order(seed, jitter, kernel):
    x, y = wavy(seed)
    tied = (5 * x).round() / 5
    # A jitter that depends on x would predict y, and a warp would rightly magnify it.
    nearly, order = tied + jitter * wavy(seed + 1)[0], y.argsort()
    layer = Layer([ks.Increasing()], kernel=kernel())
    fit = layer(nearly[order], y[order])
    assert_increasing(fit, y)
    assert_same(fit(nearly), layer(tied, y)(tied), 1e-3)


@quick
@given(seeds, st.sampled_from([30.0, 1e4, -1e9]), losses)
def test_one_far_outlier_in_x(seed, place, loss):
    x, y = wavy(seed)
    x[0] = place
    assert_increasing(Layer([ks.Increasing()], loss=loss)(x, y), y)


@quick
@given(seeds, st.sampled_from([0.0, 7.0, -1e9]))
def test_a_constant_column_changes_nothing(seed, value):
    x, y = wavy(seed)
    wide = torch.cat([x, torch.full_like(x, value)], 1)
    fit = Layer([ks.Increasing(0), ks.Decreasing(1)], kernel=ks.Gaussian([0.2, 1 + abs(value)]))(
        wide, y
    )
    assert_same(fit(wide), Layer([ks.Increasing()], kernel=ks.Gaussian(0.2))(x, y)(x), 5e-3)


@quick
@given(seeds, st.sampled_from([0.0, 0.1, -3e9, 1e-9]), st.sampled_from([1, 2, 41]), losses)
def test_constant_y_is_reproduced(seed, value, rows, loss):
    x, _ = wavy(seed, rows)
    layer = Layer([ks.Increasing(), ks.Convex()], loss=loss)
    fit = layer(x, torch.full((rows,), value, dtype=torch.float64))
    assert (fit(x) - value).abs().max() <= 1e-6 * (abs(value) or 1)
    fit(x).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@quick
@given(st.lists(st.tuples(st.integers(-5, 5), st.integers(-9, 9)), min_size=1, max_size=4), losses)
def test_a_few_rows_of_integers(rows, loss):
    x, y = torch.tensor(rows).T
    fit = Layer([ks.Increasing()], loss=loss)(x, y)
    assert fit(x).dtype == torch.float32
    assert_increasing(fit, y)
    assert y.min() - 1 <= fit(x).mean() <= y.max() + 1


@quick
@given(seeds, losses, st.sampled_from([ks.Gaussian, ks.Matern]))
def test_weights_drop_and_repeat_rows(seed, loss, kernel):
    x, y = wavy(seed)
    x[0], y[0] = 50.0, 1e12
    weights = torch.ones(41)
    weights[0] = 0
    layer = Layer([ks.Increasing()], loss=loss, kernel=kernel())
    assert_same(layer(x, y, weights)(x[1:]), layer(x[1:], y[1:])(x[1:]), 1e-4)
    weights[1:4] = 2
    repeated = torch.cat([torch.arange(1, 41), torch.arange(1, 4)])
    layer = Layer([ks.Increasing()], loss=loss, ridge=1e-3)
    assert_same(layer(x, y, weights)(x[1:]), layer(x[repeated], y[repeated])(x[1:]), 1e-4)


@quick
@given(seeds, st.sampled_from([[ks.Decreasing()], [ks.Increasing(), ks.Decreasing()]]))
def test_data_wholly_against_the_shape_give_their_mean(seed, shapes):
    x, _ = wavy(seed)
    y = x[:, 0].exp()
    fit = Layer(shapes)(x, y)
    assert_same(fit(x), y.mean().expand(41), 1e-6)
    assert fit.certify().holds


@quick
@given(seeds)
def test_a_constraint_given_twice(seed):
    x, y = wavy(seed)
    shapes = [ks.Increasing(), ks.Interpolates(0.5, 0.4)]
    once, twice = Layer(shapes)(x, y), Layer(shapes * 2)(x, y)
    assert twice.objective.item() == pytest.approx(once.objective.item(), rel=1e-3)
    assert twice.certify().holds


@quick
@given(seeds, st.sampled_from([torch.float32, torch.float64]), st.sampled_from([2.0, 1e6]))
def test_a_bound_that_binds_everywhere_is_exact(seed, dtype, depth):
    x, y = (tensor.to(dtype) for tensor in wavy(seed))
    values = Layer([ks.NonNegative()])(x, y - depth)(torch.linspace(-1, 2, 3001, dtype=dtype))
    assert values.min() >= 0
    assert values.max() < 1e-6 * depth


@quick
@given(seeds, st.sampled_from([1e4, 1e12, torch.inf]))
def test_a_distant_bound_changes_nothing(seed, distance):
    x, y = wavy(seed)
    free = Layer([ks.Increasing()])(x, y)
    fit = Layer([ks.Increasing(), ks.Bounded(-distance, distance)])(x, y)
    assert_same(fit(x), free(x))
    assert fit.status.rounds == free.status.rounds


@settings(quick, max_examples=20)
@given(seeds, st.sampled_from([-1e3, -9, 0, 9, 1e3]), st.sampled_from([-1e3, -9, 0, 9, 1e3]))
def test_parameters_driven_to_their_extremes(seed, bandwidth, ridge):
    x, y = wavy(seed)
    layer = Layer([ks.Increasing()])
    layer.kernel.bandwidth.theta.data.fill_(bandwidth)
    layer.ridge.theta.data.fill_(ridge)
    fit = layer(x, y)
    assert_increasing(fit, y)
    fit(x).square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@quick
@given(seeds, st.sampled_from([1e-12, 1e-3, 1.0, 1e9]))
def test_queries_outside_keep_the_shape_or_name_the_remedy(seed, distance):
    x, y = wavy(seed)
    query = torch.linspace(-distance, 1 + distance, 201, dtype=torch.float64)
    options = {"domain": ks.Box(0, 1)}
    values = Layer([ks.Increasing(), ks.Concave()], **options)(x, y)(query)
    room = 1e-9 * values.abs().max()
    assert values.diff().min() >= -room
    assert values.diff(2).max() <= room
    bounded = Layer([ks.Convex(), ks.Bounded(upper=2)], **options)(x, y)
    try:
        assert bounded(query).max() <= 2
    except ks.OutsideDomainError as error:
        assert "domain=" in str(error)

"""The bandwidth and the warp that the evidence chooses, against the simulated truth."""

import io
import pickle

import numpy as np
import pytest
import torch

import torchksos as ks

Layer = ks.ShapeConstrainedRegression


def compute_step(x):
    return np.tanh(8 * x - 4)


#: For each design: a sampler of x, the truth, and the largest RMSE at a noise of 0.1.
DESIGNS = {
    "lognormal": (lambda rng, n: rng.lognormal(0, 2, n), np.log, 0.03),
    "left-skewed": (lambda rng, n: 1e6 - rng.lognormal(0, 2, n), lambda x: -np.log(1e6 - x), 0.03),
    "outlier": (lambda rng, n: np.append(1000, rng.uniform(size=n - 1)), compute_step, 0.03),
    "heavy tails": (lambda rng, n: rng.standard_cauchy(n), np.tanh, 0.03),
    "clusters": (
        lambda rng, n: rng.uniform(size=n) + 100 * rng.binomial(1, 0.4, n),
        lambda x: compute_step(x % 100) + 2 * (x > 50),
        0.04,
    ),
    "sharp step": (lambda rng, n: rng.uniform(size=n), lambda x: np.tanh(30 * x - 15), 0.04),
}


def simulate(design="lognormal", seed=0, sample_count=500):
    draw, compute_truth, _ = DESIGNS[design]
    rng = np.random.default_rng(seed)
    x = draw(rng, sample_count)
    return x, compute_truth(x) + 0.1 * rng.normal(size=sample_count)


def compute_rmse(values, expected):
    return np.sqrt(np.mean((values.numpy(force=True) - expected) ** 2))


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("seed", range(2))
def test_default_fit_is_accurate_and_increasing_in_x(design, seed, device):
    x, y = simulate(design, seed)
    fit = Layer([ks.Increasing()]).to(device)(torch.tensor(x, device=device), y)
    _, compute_truth, max_rmse = DESIGNS[design]
    assert compute_rmse(fit(x), compute_truth(x)) < max_rmse
    grid = np.sort([*np.quantile(x, np.r_[0:1:3000j]), *(x.min() + np.ptp(x) * np.r_[-1:2:999j])])
    assert fit(grid).diff().min() > -1e-8 and fit.certify().holds
    assert fit.domain == ks.Box(x.min(), x.max())


@pytest.mark.parametrize("sample_count", [30, 200, 20_000])
def test_ordinary_data_keep_the_starting_bandwidth(sample_count):
    rng, layer = np.random.default_rng(0), Layer(domain=ks.Box(0, 1))
    for _ in range(8):
        x = rng.uniform(size=sample_count)
        fit = layer(x, np.sin(3 * x) + (0.05 + 0.3 * x) * rng.normal(size=sample_count))
        assert fit.warp is None and fit.bandwidth.item() == pytest.approx(0.2)


def test_choice_ignores_units_order_and_samples_without_weight():
    x, y = simulate()
    layer, order = Layer([ks.Increasing()], learn=False), np.random.default_rng(0).permutation(501)
    other_x, other_y = np.append(3e-5 * x - 1, 50)[order], np.append(1e9 * y, 1e20)[order]
    fit = layer(other_x, other_y, np.append(np.ones(500), 0)[order])
    torch.testing.assert_close(fit(3e-5 * x - 1) / 1e9, layer(x, y)(x), rtol=0, atol=1e-4)


def test_large_sample_is_adapted_from_a_subsample():
    x, y = simulate(sample_count=50_000)
    assert compute_rmse(Layer([ks.Increasing()])(x, y)(x), np.log(x)) < 0.01


def test_each_input_of_an_additive_kernel_gets_its_own_choice():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.lognormal(0, 2, 600), *rng.uniform(size=(2, 600))])
    expected = np.log(x[:, 0]) + x[:, 1] ** 2 + np.sin(30 * x[:, 2])
    layer = Layer([ks.Increasing(0), ks.Convex(1)], kernel=ks.Additive(3))
    fit = layer(x, expected + 0.1 * rng.normal(size=600))
    assert compute_rmse(fit(x), expected) < 0.05 and fit.certify().holds
    assert fit.warp(torch.tensor(x))[:, 1:].equal(torch.tensor(x[:, 1:]))
    assert fit.bandwidth[2] < 0.11 < fit.bandwidth[1]


def test_likelihood_is_adapted_on_the_scale_of_its_link():
    x, _ = simulate(sample_count=2000)
    y = np.random.default_rng(1).binomial(1, x / (1 + x))
    fit = Layer([ks.Increasing()], loss=ks.Logistic())(x, y)
    assert compute_rmse(fit.predict_mean(x), x / (1 + x)) < 0.025


def test_log_spaced_input_without_noise():
    maturity = np.array([0.25, 0.5, 1, 2, 3, 4, 5, 7, 8, 10, 15, 20, 30])
    rate = 4.6 - 4.5 * np.exp(-maturity / 0.2) + 1.2 * (1 - np.exp(-((maturity / 13) ** 2)))
    assert (
        Layer([ks.Increasing()])(maturity, rate)(maturity) - torch.tensor(rate)
    ).abs().max() < 0.1


@pytest.mark.parametrize("is_tuned", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_replicated_doses_are_interpolated_smoothly(is_tuned, seed):
    doses, query = np.repeat(12.5 / 2.0 ** np.arange(8), 20), np.linspace(3, 12.5, 50)
    y = 2.4 * doses / (4.5 + doses) + 0.04 * np.random.default_rng(seed).normal(size=len(doses))
    layer = Layer([ks.Increasing()])
    if is_tuned:
        ks.tune(layer, doses, y, device="cpu", progress=False)
    assert (
        np.abs(layer(doses, y)(query).numpy(force=True) - 2.4 * query / (4.5 + query)).max() < 0.05
    )


def test_bounds_pins_and_regions_hold_in_the_original_input():
    x, y = simulate()
    region = ks.Box(5.0, 40.0)
    constraints = [ks.Decreasing(region=region), ks.Bounded(-3.0), ks.Interpolates(1.0, 0.2)]
    fit = Layer(constraints)(x, y)
    assert fit.warp is not None and fit.certify().holds
    assert fit(1.0).item() == pytest.approx(0.2, abs=1e-7)
    assert fit(np.geomspace(1e-4, 1e4, 999)).min() >= -3
    slopes = fit.derivative(np.linspace(5, 40, 999))
    assert slopes.max() < 1e-8 and fit.derivative(3.0) > 0.1
    report = fit.certify()[0]
    assert region.contains(report.worst_point) and report.lower_bound <= -slopes.max()
    assert report.worst_value.item() == pytest.approx(
        -fit.derivative(report.worst_point).item(), abs=1e-9
    )


@pytest.mark.parametrize(
    "constraint",
    [
        ks.Concave(),
        ks.Increasing(max_slope=2.0),
        ks.Interpolates(1.0, 1.0, order=1),
        ks.Affine([ks.Term(1.0, order=1), ks.Term(0.1)]),
        ks.Bounded(upper=ks.PolynomialFunction([3.0, 0.1])),
    ],
    ids=repr,
)
def test_constraints_that_need_the_chain_rule_get_no_warp(constraint):
    x, y = simulate(sample_count=100)
    fit = Layer([constraint])(x, y)
    assert fit.warp is None and fit.certify().holds
    with pytest.raises(ks.UnsupportedError, match="warp of input 0 does not preserve"):
        Layer([constraint], warp=ks.Warp.from_samples(x))(x, y)


def test_given_bandwidths_and_inputs_with_gradients_are_not_adapted():
    x, y = map(torch.tensor, simulate())
    domain = ks.Box.around(x[:, None])
    fits = [
        Layer(kernel=ks.Gaussian(0.2 * domain.widths[0]))(x, y),
        Layer(adaptive=False)(x, y),
        Layer(domain=domain)(x[None, :, None], y[None])[0],
        Layer(domain=domain)(x.clone().requires_grad_(), y),
    ]
    for fit in fits:
        assert fit.warp is None and fit.bandwidth.item() == pytest.approx(0.2 * domain.widths[0])


def test_fit_is_continuous_in_y_and_a_plan_freezes_the_choice():
    x, y = simulate()
    layer = Layer([ks.Increasing()], learn=False)
    fit = layer(x, y)
    perturbed = layer(x, y + 1e-9 * np.random.default_rng(0).normal(size=len(y)))
    assert (perturbed(x) - fit(x)).abs().max() < 1e-6 * y.std()
    assert layer(x, x).warp is None
    frozen = layer(x, x, plan=pickle.loads(pickle.dumps(fit.plan)))
    assert frozen.warp(torch.tensor(x)[:, None]).equal(fit.warp(torch.tensor(x)[:, None]))


def test_learned_bandwidth_is_not_narrowed_a_second_time():
    x, y = simulate("sharp step")
    layer = Layer(domain=ks.Box(0, 1))
    chosen = layer(x, y).bandwidth.item()
    layer.kernel.bandwidth.theta.data.fill_(np.log(chosen / 0.2))
    assert chosen < 0.11 and layer(x, y).bandwidth.item() == pytest.approx(chosen)


def test_tune_decides_once_and_the_choice_is_stored():
    x, y = simulate(sample_count=200)
    layer = Layer([ks.Increasing()])
    assert ks.tune(layer, x, y, steps=0, device="cpu", progress=False).loss < 0.013
    assert not layer.adaptive and layer(x[:9], x[:9]).warp is not None
    fit, file, loaded = layer(x, y), io.BytesIO(), Layer([ks.Increasing()])
    torch.save([layer.state_dict(), layer, fit], file)
    state, unpickled, stored_fit = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    loaded.load_state_dict(state)
    module = ks.FittedFunction.from_state_dict(fit.to_module().state_dict())
    for other in (loaded.float().double()(x, y), unpickled(x, y), stored_fit, module):
        torch.testing.assert_close(other(x), fit(x), rtol=0, atol=1e-5)
    assert stored_fit.certify().holds
    loaded.load_state_dict(Layer([ks.Increasing()]).state_dict())
    assert loaded.adaptive and loaded.warp is None


def test_adapting_again_replaces_only_a_choice_that_was_adapted():
    x, y = simulate()
    layers = [Layer(), Layer(adaptive=False), Layer(warp=ks.Warp.from_samples(x))]
    for layer in layers:
        layer.adapt(x, y)
    assert [layer.warp is None for layer in layers] == [False, True, False]
    for layer in layers:
        layer.adapt(x, x)
    assert [layer.warp is None for layer in layers] == [True, True, False]


def test_checkpoint_of_0_2_0_keeps_its_bandwidth():
    x, y = simulate()
    layer = Layer()
    layer.load_state_dict(
        {"kernel.bandwidth.theta": torch.tensor(-0.5), "ridge.theta": torch.tensor(0.0)}
    )
    fit = layer(x, y)
    assert fit.warp is None and fit.bandwidth.item() == pytest.approx(
        0.2 * np.ptp(x) * np.exp(-0.5)
    )


def test_warp_is_learned_by_backprop():
    x, y = simulate(sample_count=60)
    warp = ks.Warp([0.0], [30.0], [[1.0]], [0.01])
    layer = Layer([ks.Increasing(), ks.Interpolates(1.0, 0.0)], warp=warp, learn=False)
    plan = layer(x, y).plan

    def compute_error(plan=None):
        return (layer(x, y, plan=plan)(x) - torch.tensor(y)).square().mean()

    (gradient,) = torch.autograd.grad(compute_error(plan), warp.theta)
    errors = []
    for value in (1e-5, -1e-5):
        warp.theta.data.fill_(value)
        errors.append(compute_error(plan).item())
    assert gradient.sum().item() == pytest.approx((errors[0] - errors[1]) / 2e-5, rel=1e-3)
    optimiser = torch.optim.Adam(layer.parameters(), 0.4)
    for _ in range(12):
        optimiser.zero_grad()
        compute_error().backward()
        optimiser.step()
    assert compute_error() < 0.2 * errors[0]
    with pytest.raises(ks.UnsupportedError, match="learn=False"):
        layer(x, y, constraints=ks.NonNegative(region=ks.Box(2, 9)))


def test_warped_module_exports_and_reports_queries_outside_the_domain():
    x, y = simulate(sample_count=100)
    query = torch.tensor([0.1, 1.0, 1e5], dtype=torch.float64)
    module = Layer([ks.Increasing()])(x, y).to_module()
    torch.testing.assert_close(torch.export.export(module, (query,)).module()(query), module(query))
    with pytest.raises(ks.OutsideDomainError, match="A query lies outside Box"):
        Layer(outside="raise")(x, y)(query)

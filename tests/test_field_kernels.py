"""Curl-free, divergence-free, even and odd kernels, and differential equalities."""

import copy

import field_reference as reference
import pytest
import torch
from field_reference import assert_gradients, sample_polygon, sample_rotating_field, solve_field

import torchksos as ks
from torchksos.features.basis import build_basis
from torchksos.features.centres import Sites

SQUARE = [[-1, -1], [1, -1], [1, 1], [-1, 1]]
KERNEL_PAIRS = {
    "curl-free": lambda s: (ks.CurlFree(ks.Gaussian(s)), reference.create_curl_free_kernel(s)),
    "divergence-free": lambda s: (
        ks.DivergenceFree(ks.Gaussian(s)),
        reference.create_divergence_free_kernel(s),
    ),
    "odd gradient": lambda s: (
        ks.Odd(ks.CurlFree(ks.Gaussian(s))),
        reference.symmetrise_kernel(reference.create_curl_free_kernel(s), -1),
    ),
    "even": lambda s: (
        ks.Even(ks.Gaussian(s)),
        reference.symmetrise_kernel(
            reference.create_diagonal_kernel(reference.create_gaussian_kernel(s)), 1
        ),
    ),
}


def create_layer(kernel, constraints=(), inputs=2, **options):
    settings = {"outputs": inputs, "ridge": 1e-3, "intercept": False, "domain": ks.Box(-1, 1)}
    return ks.ShapeConstrainedRegression(constraints, kernel=kernel, **settings | options)


def compute_jacobians(fit, x):
    """`(M, output, input)`, from `fit(x)` alone."""
    return torch.autograd.functional.jacobian(lambda x: fit(x).sum(0), x).transpose(0, 1)


@pytest.mark.parametrize("inputs", [2, 3, 5])
@pytest.mark.parametrize("name", KERNEL_PAIRS)
def test_unconstrained_fits_match_the_representer_theorem(name, inputs, device):
    x, y = sample_rotating_field(15, inputs=inputs)
    kernel, exact = KERNEL_PAIRS[name](0.6 * inputs)
    fit = create_layer(kernel, inputs=inputs)(x.to(device), y.to(device))
    expected = solve_field(exact, x, y, 1e-3, x[:0], None)
    assert fit.objective.item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("inputs", [2, 4])
@pytest.mark.parametrize("inner", [ks.Gaussian, ks.Cauchy, ks.Matern, ks.Additive], ids=repr)
def test_curl_and_divergence_vanish_in_any_units(inner, inputs):
    x, y = sample_rotating_field(20, inputs=inputs)
    units = 10.0 ** torch.arange(inputs, dtype=torch.float64)
    query = 0.5 * sample_rotating_field(30, inputs=inputs)[0] * units
    options = {"interactions": [(0, 1)]} if inner is ks.Additive else {}

    def fit_field(kernel, y):
        return ks.ShapeConstrainedRegression(outputs=inputs, kernel=kernel)(x * units, y)

    jacobians = compute_jacobians(fit_field(ks.CurlFree(inner(**options)), y / units), query)
    jacobians = jacobians * units * units[:, None]
    assert (jacobians - jacobians.mT).abs().max() < 1e-7 and jacobians.abs().max() > 0.1
    rotation = (y - (2 * x).sin()) * units
    jacobians = compute_jacobians(fit_field(ks.DivergenceFree(inner(**options)), rotation), query)
    assert (
        jacobians.diagonal(dim1=1, dim2=2).sum(-1).abs().max() < 1e-7
        and jacobians.abs().max() > 0.01
    )


@pytest.mark.parametrize("name", ["curl-free", "odd gradient"])
def test_hard_invariant_gradient_fields(name, device):
    x, y = sample_rotating_field(20)
    kernel, exact = KERNEL_PAIRS[name]([0.8, 1.1])
    fit = create_layer(kernel, [ks.Invariant(ks.Box(-1, 1))])(x.to(device), y.to(device))
    points, inward = sample_polygon(SQUARE, 1001)
    assert fit.certify().holds and (fit(points.to(device)).cpu() * inward).sum(-1).min() > -1e-9
    expected = solve_field(exact, x, y, 1e-3, *sample_polygon(SQUARE, 50))
    assert fit.objective.item() == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize(
    "method", [ks.SOC(), ks.Sampled(64), ks.KSoS(64)], ids=["SOC", "Sampled", "kSoS"]
)
@pytest.mark.parametrize("name", KERNEL_PAIRS)
def test_every_method_bounds_a_component(name, method):
    x, y = sample_rotating_field(20)
    fit = create_layer(
        KERNEL_PAIRS[name](1.2)[0], [ks.Bounded(upper=0.05, output=0)], method=method
    )(x, y)
    maximum = fit(fit.domain.points(100**2 if method.hard else 64))[:, 0].max()
    assert 0.04 < maximum < 0.05 + (1e-9 if method.hard else 1e-4)
    dense_maximum, report = fit(fit.domain.points(100**2))[:, 0].max(), fit.certify()[0]
    assert report.lower_bound <= 0.05 - dense_maximum and report.proved == (
        dense_maximum < 0.05 + 1e-9
    )


@pytest.mark.parametrize(
    "kernel",
    [
        ks.CurlFree(ks.Gaussian([0.7, 1.5])),
        ks.CurlFree(ks.Matern(2.5)),
        ks.DivergenceFree(ks.Gaussian([1.5, 2.0, 4.0])),
        ks.DivergenceFree(ks.Cauchy(2.0)),
        ks.Odd(ks.DivergenceFree(ks.Matern(3.5)), centre=0.2),
    ],
)
@torch.no_grad()
def test_bounds_cover_every_function_of_the_basis(kernel):
    inputs = max(2, *(theta.numel() for theta in kernel.parameters()))
    domain, cpu = ks.Box(-1, 1).expand(inputs), torch.device("cpu")
    basis = build_basis(kernel.components(domain, cpu)[0].kernel, Sites(domain, cpu), None)
    x = 0.9 * sample_rotating_field(50, inputs=inputs)[0][None]
    cell = (x - 0.05, x + 0.05)
    for count in range(int(min(basis.smoothness, 2)) + 1):
        for channel in range(inputs):
            order = (count,) + (0,) * (inputs - 1)
            centre, corner = (
                basis.sections(p, order, channel) @ basis.transform for p in (x, cell[1])
            )
            ratio = centre.norm(dim=-1) / basis.bound(order, channel, *cell)
            assert 0.5 < ratio.max() <= 1 + 1e-9
            assert ((corner - centre).norm(dim=-1) <= basis.modulus(order, channel, *cell)).all()


@pytest.mark.parametrize("name", KERNEL_PAIRS)
def test_gradients_match_central_differences(name):
    x, y = sample_rotating_field(12)
    query, bandwidth = sample_rotating_field(5)[0], x.new_tensor([1.3, 1.6])

    def fit_field(x, y, bandwidth, plan=None):
        kernel = {
            "curl-free": ks.CurlFree,
            "divergence-free": ks.DivergenceFree,
            "odd gradient": lambda k: ks.Odd(ks.CurlFree(k)),
            "even": ks.Even,
        }[name](ks.Gaussian(bandwidth))
        edge_bound = ks.Bounded(upper=-0.1, output=0, region=ks.Box([1, 0], [1, 1]))
        return create_layer(kernel, [edge_bound], ridge=None)(x, y, plan=plan)

    plan = fit_field(x, y, bandwidth).plan
    assert_gradients(
        lambda *arguments: fit_field(*arguments, plan)(query).square().sum(), x, y, bandwidth
    )


@pytest.mark.parametrize("kernel", [ks.Odd(ks.CurlFree()), ks.DivergenceFree(ks.Matern())])
def test_batches_copies_and_modules(kernel):
    x, y = (tensor.view(2, 10, 2).float() for tensor in sample_rotating_field(20))
    layer = create_layer(kernel)
    batch, single = layer(x, y), copy.deepcopy(layer)(x[1], y[1])
    assert batch(x).dtype == torch.float32 and batch.bandwidth.shape == (2,)
    torch.testing.assert_close(batch[1].to_module()(x[0]), single(x[0]))


@pytest.mark.parametrize("inner", [ks.Gaussian, ks.Laplace, ks.Matern, ks.Exponential])
@pytest.mark.parametrize(("symmetry", "sign"), [(ks.Even, 1), (ks.Odd, -1)])
def test_symmetry_equals_mirrored_data(symmetry, sign, inner):
    x = torch.rand(30, dtype=torch.float64) * 1.5 - 0.5
    y = (3 * x).sin() + x.square() + 0.1 * torch.randn_like(x)
    options = {"domain": ks.Box(-1, 1), "ridge": 1e-3}
    bounded, query = [ks.Bounded(-0.8, 0.8)], torch.linspace(-1, 1, 2001, dtype=torch.float64)
    fit = ks.ShapeConstrainedRegression(bounded, kernel=symmetry(inner(bandwidth=0.6)), **options)(
        x, y
    )
    reference_layer = ks.ShapeConstrainedRegression(bounded, kernel=inner(bandwidth=0.6), **options)
    expected_fit = reference_layer(torch.cat([x, -x]), torch.cat([y, sign * y]))
    assert fit.certify().holds and fit(query).abs().max() < 0.8 + 1e-9
    assert (fit(query) - sign * fit(-query)).abs().max() < 1e-9
    assert fit.objective.item() == pytest.approx(expected_fit.objective.item(), rel=2e-3)


def test_constraint_is_active_at_the_centre_of_symmetry():
    x = 3 + torch.rand(40, dtype=torch.float64)
    y, options = (5 * (x - 3)).sin(), {"domain": ks.Box(3, 4)}
    odd = ks.ShapeConstrainedRegression([ks.NonNegative()], kernel=ks.Odd(centre=3), **options)
    even = ks.ShapeConstrainedRegression([ks.Increasing()], kernel=ks.Even(centre=3), **options)
    assert odd(x, y).certify().holds and odd(x, y)(3.3) > 0.8
    assert even(x, -y).certify().holds and even(x, -y)(3.9) - even(x, -y)(3.3) > 1


def test_constraint_is_active_on_the_axis_of_symmetry():
    x = torch.rand(40, 2, dtype=torch.float64)
    y = x.square().sum(1) + 0.05 * torch.randn(40)
    options = {"kernel": ks.Even(input=0), "domain": ks.Box(0, 1)}
    hard, sampled = (
        ks.ShapeConstrainedRegression([ks.Increasing(0)], method=method, **options)(x, y)
        for method in (ks.SOC(), ks.Sampled(900))
    )
    assert hard.certify().holds and hard.objective < 1.01 * sampled.objective


def test_invariance_improves_a_divergence_free_fit():
    def compute_solution(x):
        return (torch.pi * x).sin() * (torch.pi * x).cos().flip(-1) * x.new_tensor([1, -1])

    x, query = torch.rand(40, 2, dtype=torch.float64), torch.rand(500, 2, dtype=torch.float64)
    y = compute_solution(x) + 0.1 * torch.randn(40, 2)
    layer = ks.ShapeConstrainedRegression(outputs=2, kernel=ks.DivergenceFree(), method=ks.KSoS())
    unconstrained, constrained = layer(x, y), layer(x, y, constraints=ks.Invariant(ks.Box(0, 1)))
    assert constrained.certify()[0].lower_bound > -1e-5
    assert (constrained(query) - compute_solution(query)).norm() < 0.7 * (
        unconstrained(query) - compute_solution(query)
    ).norm()


@pytest.mark.parametrize("inner", [ks.Gaussian(), ks.Polynomial(4), ks.Additive([0, (0, 1), 2])])
def test_nested_symmetries_both_hold(inner):
    x, _ = sample_rotating_field(60, inputs=3)
    y = x[:, 0] * (1 + (x[:, 1] - 0.2).square())
    kernel = ks.Odd(ks.Even(inner, input=1, centre=0.2), input=0)
    fit = ks.ShapeConstrainedRegression(kernel=kernel)(x, y)
    flipped = x * x.new_tensor([1, -1, 1]) + x.new_tensor([0, 0.4, 0])
    assert (fit(x) - y).abs().max() < 0.05 and (fit(flipped) - fit(x)).abs().max() < 1e-8
    assert (fit(x * x.new_tensor([-1, 1, 1])) + fit(x)).abs().max() < 1e-8


def create_laplace_equation(count):
    points = ks.Box([0, 0], [1, 1]).points(count)
    return ks.Equality([ks.Term(order=(2, 0)), ks.Term(order=(0, 2))], points)


@pytest.mark.parametrize(
    ("count", "kernel"),
    [(25, None), (400, None), (64, ks.Gaussian(0.35)), (400, ks.Gaussian() + ks.Polynomial(6))],
)
def test_laplace_equation_reduces_the_error(count, kernel):
    def compute_solution(x):
        return x[:, 0].exp() * x[:, 1].cos()

    x, query = torch.rand(60, 2, dtype=torch.float64), torch.rand(500, 2, dtype=torch.float64)
    y, harmonic = compute_solution(x) + 0.05 * torch.randn(60), create_laplace_equation(count)
    layer, points = ks.ShapeConstrainedRegression(kernel=kernel), harmonic.points
    fit, unconstrained = layer(x, y, constraints=harmonic), layer(x, y)
    laplacian = fit.derivative(points, (2, 0)) + fit.derivative(points, (0, 2))
    assert fit.certify().holds and laplacian.abs().max() < 1e-7
    assert (fit(query) - compute_solution(query)).norm() < (
        unconstrained(query) - compute_solution(query)
    ).norm()


@pytest.mark.parametrize("frequency", [0.0, 4.0], ids=["laplace", "helmholtz"])
def test_more_points_of_an_equation_keep_the_accuracy(frequency, device):
    def compute_solution(x):
        rate = torch.tensor(4 - frequency**2 + 0j).sqrt()
        return (rate * x[:, 0]).cosh().real * (2 * x[:, 1]).sin()

    x, query = torch.rand(2, 80, 2, dtype=torch.float64)
    y, errors = compute_solution(x) + 0.05 * torch.randn(80), []
    terms = [ks.Term(order=(2, 0)), ks.Term(order=(0, 2)), ks.Term(frequency**2)]
    for count in (49, 100, 400):
        equation = ks.Equality(terms, ks.Box([0, 0], [1, 1]).points(count))
        fit = ks.ShapeConstrainedRegression([equation]).to(device)(x.to(device), y.to(device))
        residuals = fit(query.to(device)).cpu() - compute_solution(query)
        errors.append(residuals.square().mean().sqrt())
    assert max(errors) < min(1.1 * errors[0], 0.05)
    assert fit([5.0, 5.0]).abs() < 1e3


@pytest.mark.parametrize(
    ("trigger_error", "message"),
    [
        (lambda: ks.CurlFree(0.5), "takes a kernel"),
        (
            lambda: create_layer(ks.Gaussian(0.6), [create_laplace_equation(400)], domain=None)(
                *sample_rotating_field(9, 0)
            ),
            "Polynomial",
        ),
        (lambda: create_layer(ks.CurlFree(ks.Laplace()))(*sample_rotating_field(9)), "nu ≥ 1.5"),
        (lambda: create_layer(ks.CurlFree(ks.Even()))(*sample_rotating_field(9)), "around it"),
        (
            lambda: create_layer(ks.CurlFree(), outputs=None)(
                sample_rotating_field(9)[0], torch.ones(9)
            ),
            "outputs=2",
        ),
        (
            lambda: create_layer(ks.CurlFree() + ks.Gaussian())(*sample_rotating_field(9)),
            "its like",
        ),
        (
            lambda: create_layer(ks.DivergenceFree(ks.Additive()))(*sample_rotating_field(9)),
            "two inputs",
        ),
        (
            lambda: create_layer(ks.DivergenceFree(), [ks.Invariant(ks.Box(0, 1))])(
                *sample_rotating_field(9)
            ),
            "KSoS",
        ),
        (
            lambda: create_layer(ks.CurlFree(ks.Matern(1.5)), [ks.Increasing(0)])(
                *sample_rotating_field(9)
            ),
            "smoother",
        ),
        (
            lambda: create_layer(ks.Odd(ks.CurlFree(), input=0))(*sample_rotating_field(9)),
            "mirror all",
        ),
        (lambda: create_layer(ks.Even(input=2))(*sample_rotating_field(9)), "among 2"),
        (lambda: create_layer(ks.Even(centre=[0, 0, 0]))(*sample_rotating_field(9)), "one centre"),
        (
            lambda: create_layer(ks.Even(ks.Odd(centre=1)))(*sample_rotating_field(9)),
            "share its centre",
        ),
    ],
)
def test_invalid_input_raises(trigger_error, message):
    with pytest.raises((ValueError, TypeError), match=message):
        trigger_error()

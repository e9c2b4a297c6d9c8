"""What the constraints mean beyond the contract suite, and how they refuse bad arguments."""

import copy
import pickle
from math import inf, nan

import numpy as np
import pytest
import torch
from torch import nn

import torchksos as ks

X = torch.linspace(0, 1, 30, dtype=torch.float64)
Y = (6 * X).sin()
GRID = torch.linspace(0, 1, 501, dtype=torch.float64)
FAR = torch.linspace(-3, 4, 1401, dtype=torch.float64)


def fitted(*constraints, inputs=1, outputs=None, **options):
    x = X if inputs == 1 else ks.Box([0] * inputs, [1] * inputs).points(60)
    y = Y if inputs == 1 else (x @ torch.linspace(4, 2, inputs).double()).sin()
    y = y if outputs is None else torch.stack([y.roll(7 * q) for q in range(outputs)], -1)
    return ks.ShapeConstrainedRegression(constraints, outputs=outputs, ridge=1e-3, **options)(x, y)


def bounded(derivative_bound):
    return ks.Bounded(lower=ks.BoundedFunction(lambda x: x[..., 0], derivative_bound))


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: ks.Bounded(), ValueError, "lower bound"),
        (lambda: ks.NonNegative(region=(0, 1)), TypeError, "Box"),
        (lambda: ks.Increasing(min_slope=-1), ValueError, "min_slope"),
        (lambda: ks.Increasing(min_slope=torch.tensor([1, -1])), ValueError, "min_slope"),
        (lambda: ks.Decreasing(min_slope=2.0), ValueError, "signed"),
        (lambda: ks.NonCrossing(order="up"), ValueError, "'increasing'"),
        (lambda: ks.NonCrossing(order=[1, 0], output=[0, 1]), ValueError, "ignored"),
        (lambda: ks.NMonotone(1.5), ValueError, "integer"),
        (lambda: ks.NMonotone(2, sign=0), ValueError, "sign"),
        (lambda: ks.AlternatingMonotone(-1), ValueError, "integer"),
        (lambda: ks.Affine([]), ValueError, "one term"),
        (lambda: ks.Affine([1.0, 2.0]), TypeError, "list of Term"),
        (lambda: ks.Affine([ks.Term(output=0)], output=1), ValueError, "ignored"),
        (lambda: ks.InterceptBounds(), ValueError, "lower bound"),
        (lambda: ks.InterceptBounds(torch.sin), TypeError, "does not vary"),
        (lambda: ks.AffineSystem([1, -1]), ValueError, "matrix"),
        (lambda: ks.AffineSystem([[1, -1]], U=[[1]]), ValueError, "U must"),
        (lambda: ks.AffineSystem([[1, -1]], b0=[1, 2]), ValueError, "b0 must"),
        (lambda: ks.AffineSystem([[1, -1]], D=[0, 1]), ValueError, "D is a list of 2"),
        (lambda: ks.AffineSystem([[1]], D={1: torch.sin}), TypeError, "use Affine"),
        (lambda: ks.AffineSystem([[1]], f0=2.0), TypeError, "functions of x"),
        (lambda: ks.PolynomialFunction([]), ValueError, "each monomial"),
        (lambda: ks.PolynomialFunction(2.0), ValueError, "each monomial"),
        (lambda: ks.PolynomialFunction({(0,): 1, (1, 1): 2}), ValueError, "same inputs"),
        (lambda: ks.PolynomialFunction({(-1,): 1}), ValueError, "non-negative"),
        (lambda: ks.BoundedFunction(torch.sin, 1.0), TypeError, "two functions"),
        (lambda: ks.Piecewise([0.5], [1.0]), ValueError, "one more piece"),
        (lambda: ks.Piecewise([0.5, 0.2], [1, 2, 3]), ValueError, "increasing"),
        (lambda: ks.Piecewise([0.5], [None, 2]), TypeError, "infinite bound"),
        (lambda: ks.Piecewise([nan], [1, 2]), ValueError, "increasing"),
    ],
)
def test_bad_arguments_are_refused_at_once(build, error, words):
    with pytest.raises(error, match=words):
        build()


@pytest.mark.parametrize(
    ("constraint", "options", "words"),
    [
        (ks.Increasing(), {"inputs": 2}, "needs input="),
        (ks.Increasing(2), {"inputs": 2}, "names input 2"),
        (ks.Increasing("age"), {}, "names input 'age'"),
        (ks.Convex([]), {}, "at least one input"),
        (ks.Supermodular(), {}, "two inputs or more"),
        (ks.MajorisationMonotone([0, 0]), {"inputs": 2}, "none twice"),
        (ks.NonNegative(output=1), {}, "names output 1"),
        (ks.NonNegative(output=[]), {}, "at least one output"),
        (ks.NonNegative(region=ks.Box([0, 0], [1, 1])), {}, "has 2 inputs"),
        (ks.NonNegative(region=ks.Box(2, 3)), {"domain": ks.Box(0, 1)}, "do not meet"),
        (ks.NonCrossing(), {}, "two outputs"),
        (ks.NonCrossing(order=[0, 1, 0]), {"outputs": 2}, "none twice"),
        (ks.NonCrossing(gap=inf), {"outputs": 2}, "infinite"),
        (ks.Bounded(lower=nan), {}, "NaN"),
        (ks.Bounded(lower=inf), {}, "infinite"),
        (ks.Bounded(lower=lambda x: x.sum(-2)[0]), {"method": ks.Sampled()}, "must map points"),
        (ks.Bounded(lower=lambda x: x.log()), {"method": ks.Sampled()}, "NaN or infinite"),
        (ks.Bounded(lower=ks.PolynomialFunction({(1, 1): 1})), {}, "has 2 inputs"),
        (ks.Bounded(lower=ks.Piecewise([0.5], [0, 1], input=1)), {}, "names input 1"),
        (ks.Bounded(lower=ks.Piecewise([0.5], [0, inf])), {}, "infinite"),
        (ks.Bounded(lower=ks.Piecewise([0.5], torch.tensor([inf, 0]))), {}, "infinite"),
        (bounded(lambda order, lower, upper: -1.0), {}, "derivative_bound"),
        (ks.Affine([ks.Term(inf)]), {}, "infinite"),
        (ks.Affine([ks.Term(order=1)]), {"inputs": 2}, "one per input"),
        (ks.Equality([ks.Term()], [0.9], region=ks.Box(0, 0.5)), {}, "outside its region"),
        (ks.Interpolates([0, 1], [1, 2, 3]), {}, "has 2 point"),
        (ks.Interpolates(0.5, nan), {}, "finite"),
        (ks.Interpolates([[0, 1]], [1]), {}, "finite points of shape"),
        (ks.AffineSystem([[1, -1]]), {}, "2 column"),
        (ks.AffineSystem([[0]]), {}, "all zeros"),
        (ks.AffineSystem([[inf]]), {}, "finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_arguments_that_do_not_suit_the_fit_are_refused(constraint, options, words):
    with pytest.raises(ValueError, match=words):
        fitted(constraint, **options)


@pytest.mark.parametrize("method", [ks.SOC(), ks.Sampled(9), ks.KSoS(9)], ids=str)
def test_a_kernel_that_is_too_rough_is_refused_by_name(method):
    with pytest.raises(ks.UnsupportedError, match=r"NMonotone\(n=3\) needs 3"):
        fitted(ks.NMonotone(3), kernel=ks.Matern(2.5), method=method)


@pytest.mark.parametrize(
    "constraint", [ks.Bounded(lower=lambda x: x[..., 0]), ks.AffineSystem([[1]], f0=torch.sinh)]
)
def test_a_function_without_bounds_needs_a_method_that_samples(constraint):
    with pytest.raises(ks.UnsupportedError, match="Sampled"):
        fitted(constraint)
    assert (fitted(constraint, method=ks.Sampled(X))(X) > X - 1e-8).all()


def test_contradictions_name_their_constraints():
    with pytest.raises(ks.InfeasibleError, match="AlternatingMonotone.* and Increasing"):
        fitted(ks.AlternatingMonotone(2), ks.Increasing(min_slope=1.0))


def test_orders_mean_their_definitions():
    u, v = torch.rand(2, 2000, 3, dtype=torch.float64)
    options = {"inputs": 3, "kernel": ks.Gaussian(1.0), "domain": ks.Box(0, 1)}
    fit = fitted(ks.Supermodular(), **options)
    excess = fit(u.maximum(v)) + fit(u.minimum(v)) - fit(u) - fit(v)
    assert excess.min() > -1e-9 and excess.max() > 0.01

    fit = fitted(ks.MajorisationMonotone([2, 0, 1]), **options)
    below = ((v - u)[:, [2, 0, 1]].cumsum(1) >= 0).all(1)
    assert (fit(v) - fit(u))[below].min() > -1e-9 and (v < u).any(1)[below].sum() > 100


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ([ks.NMonotone(2, sign=-1)], [ks.Concave()]),
        ([ks.AlternatingMonotone(2)], [ks.NonNegative(), ks.Decreasing(), ks.Convex()]),
        (
            [ks.AffineSystem(W=[[1, -1], [1, 0], [0, 1]], D=[0, 1, 1], b0=[0.5, 0, 0])],
            [ks.NonCrossing(0.5, "decreasing"), ks.Increasing()],
        ),
        ([ks.AffineSystem([[0, 0]], U=[[0, 1]], b0=1.0)], [ks.InterceptBounds(1.0, output=1)]),
        (
            [ks.AffineSystem([[1, 0]], D=2, f0=ks.PolynomialFunction([0, 5, -1.5]))],
            [ks.Affine([ks.Term(order=2)], 3.0, output=0)],
        ),
        ([ks.Affine([(ks.PolynomialFunction([1.0, 0.0]),)], -0.5)], [ks.Bounded(lower=0.5)]),
    ],
)
def test_two_ways_to_say_one_thing_agree(one, other):
    values = [fitted(*constraints, outputs=2)(GRID) for constraints in (one, other)]
    torch.testing.assert_close(*values, rtol=0, atol=5e-3)


def test_intercepts_can_be_bounded_or_penalised():
    assert fitted(ks.InterceptBounds(2.0, 3.0)).intercept.item() == pytest.approx(2.0)
    # With a penalty as large as the ridge, an intercept is a constant added to the kernel.
    kernel = (-((X[:, None] - X) ** 2) / (2 * 0.2**2)).exp() + 1
    expected = kernel @ torch.linalg.solve(kernel + len(X) * 1e-3 * torch.eye(len(X)), Y)
    fit = fitted(kernel=ks.Gaussian(0.2), intercept_ridge=1e-3)
    torch.testing.assert_close(fit(X), expected, rtol=0, atol=1e-5)


def test_supermodularity_across_additive_groups_is_called_vacuous():
    with pytest.warns(UserWarning, match="vacuous"):
        fitted(ks.Supermodular(), inputs=3, kernel=ks.Additive())
    fit = fitted(ks.Supermodular(), inputs=3, kernel=ks.Additive([(0, 1), 2]))
    assert fit.certify().holds
    assert fit.derivative(fit.domain.points(9**3), (1, 1, 0)).min() > -1e-9


@pytest.mark.parametrize(
    "build",
    [
        lambda t: ks.Bounded(lower=t),
        lambda t: ks.Bounded(lower=ks.Piecewise([0.5], [0.0, t])),
        lambda t: ks.InterceptBounds(lower=t),
        lambda t: ks.AffineSystem(t[..., None, None], U=[[1.0]], b0=t[..., None]),
        lambda t: ks.Interpolates(0.5, t[..., None]),
    ],
)
def test_batched_bounds_give_each_problem_its_own_answer(build):
    bounds = torch.tensor([0.2, 0.7], dtype=torch.float64)
    together = fitted(build(bounds))
    assert together.certify().holds
    for index, bound in enumerate(bounds):
        torch.testing.assert_close(together[index](X), fitted(build(bound))(X), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "build",
    [
        lambda t: ks.Bounded(lower=t),
        lambda t: ks.Bounded(lower=ks.PolynomialFunction({(0,): t, (1,): 0.1})),
        lambda t: ks.Bounded(lower=ks.Piecewise([0.5], [-1.0, t])),
        lambda t: ks.AffineSystem([[1]], f0=ks.PolynomialFunction([0.0, 0.1]), b0=t),
    ],
)
def test_parameters_are_trained_and_earlier_fits_do_not_change(build):
    bound = nn.Parameter(torch.tensor(0.1, dtype=torch.float64))
    layer = ks.ShapeConstrainedRegression([build(bound)], learn=False)
    assert [id(parameter) for parameter in layer.parameters()] == [id(bound)]
    before = layer(X, Y)
    (-before(X).mean()).backward()
    torch.optim.SGD(layer.parameters(), lr=1.0).step()
    assert bound > 0.2 and before.certify().holds
    for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert twin(X, Y)(1.0) >= bound


def test_arguments_may_be_arrays():
    fit = fitted(
        ks.Increasing(np.int64(0), np.float32(0.25), output=np.arange(2)),
        ks.Interpolates(np.array([0.0, 1.0]), np.array([0.0, 1.0]), output=np.int64(1)),
        outputs=2,
    )
    assert fit.derivative(GRID).min() > 0.25 - 1e-9
    assert fit([0.0, 1.0])[:, 1].tolist() == pytest.approx([0, 1], abs=1e-9)


@pytest.mark.parametrize("place", [0.5, 1.0])
def test_both_pieces_hold_at_a_break(place):
    fit = fitted(ks.Bounded(lower=ks.Piecewise([place], [-inf, 0.5])))
    assert fit(place) > 0.5 - 1e-9 > fit(0.0) and fit.certify().holds


def test_shapes_hold_outside_the_domain():
    values = fitted(ks.AlternatingMonotone(2))(FAR)
    assert values.min() >= 0 and values.diff().max() < 1e-9 and values.diff(2).min() > -1e-9
    assert fitted(ks.Bounded(lower=ks.Piecewise([0.5], [0.0, -2.0])))(FAR[FAR < 0.5]).min() > -1e-9

    u, v = 5 * torch.rand(2, 2000, 2, dtype=torch.float64) - 2
    fit = fitted(ks.Supermodular(), inputs=2)
    assert (fit(u.maximum(v)) + fit(u.minimum(v)) - fit(u) - fit(v)).min() > -1e-9


@pytest.mark.parametrize(
    ("constraint", "inputs"),
    [(ks.NMonotone(3), 1), (ks.Bounded(ks.PolynomialFunction([0, 1])), 1)],
)
def test_queries_are_refused_where_no_extension_keeps_the_shape(constraint, inputs):
    with pytest.raises(ks.OutsideDomainError, match="domain="):
        fitted(constraint, inputs=inputs)(torch.full((1, inputs), 2.0))

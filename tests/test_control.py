"""The controllability kernel, against Gramians, closed forms and SciPy's integrator."""

import cvxpy as cp
import numpy as np
import pytest
import torch
from field_reference import assert_gradients
from scipy.integrate import quad_vec, solve_ivp
from scipy.interpolate import CubicSpline
from scipy.linalg import expm

import torchksos as ks
from torchksos.features.basis import build_basis
from torchksos.features.centres import Sites

CART = (np.array([[0.0, 1.0], [0.0, 0.0]]), np.array([[0.0], [1.0]]))
SYSTEMS = {
    "cart": CART,
    "oscillator": (np.array([[0.0, 1.0], [-400.0, -1.0]]), np.array([[0.0], [30.0]])),
    "pendulum": (np.array([[0.0, 1.0], [9.0, 0.0]]), np.array([[0.0], [1e-3]])),
    "two controls": (
        np.array([[-1.0, 2.0, 0.0], [0.0, 0.0, 1.0], [1.0, -3.0, -60.0]]),
        np.array([[1.0, 0.0], [0.0, 0.0], [0.5, 2.0]]),
    ),
}
TIMES = torch.linspace(0, 1, 4001, dtype=torch.float64)


def create_layer(system, constraints=(), **options):
    settings = {"outputs": len(system.A), "domain": ks.Box(0, 1)}
    return ks.ShapeConstrainedRegression(constraints, kernel=system, **settings | options)


def compute_gramian(A, B, s, t, start=0.0):
    return quad_vec(lambda r: expm((s - r) * A) @ B @ B.T @ expm((t - r) * A).T, start, min(s, t))[
        0
    ]


@pytest.mark.parametrize("name", SYSTEMS)
@torch.no_grad()
def test_least_energy_between_two_states(name, device):
    A, B = SYSTEMS[name]
    first, last = np.linspace(0.5, -0.5, len(A)), np.ones(len(A))
    system = ks.Controllability(A, B, start=1.0, initial_scale=1.0)
    ends = ks.Interpolates([1.0, 3.0], np.stack([first, last]))
    fit = create_layer(system, [ends], domain=ks.Box(1, 3)).to(device)()
    displacement = last - expm(2 * A) @ first
    costate = np.linalg.solve(compute_gramian(A, B, 3, 3, start=1), displacement)
    assert fit.norm.item() ** 2 == pytest.approx(first @ first + displacement @ costate, rel=1e-4)
    for t in (1.0, 1.777, 2.5):
        expected = B.T @ expm((3 - t) * A).T @ costate
        size = (displacement @ costate) ** 0.5
        np.testing.assert_allclose(system.control(fit, t).cpu(), expected, atol=2e-3 * size)


@pytest.mark.parametrize("limit", [1 / 9, 0.05])
def test_the_bryson_denham_problem(limit, device):
    """Reversing the velocity with the position at most `limit` takes the energy 8 / (9 limit)."""
    cart = ks.Controllability(*CART, initial_scale=1.0)
    constraints = [ks.Interpolates([0, 1], [[0, 1], [0, -1]]), ks.Bounded(upper=limit, output=0)]
    fit = create_layer(cart, constraints).to(device)()
    assert fit.certify().holds and fit(TIMES.to(device))[:, 0].max() < limit + 1e-9
    assert fit.norm.item() ** 2 - 1 == pytest.approx(8 / (9 * limit), rel=1e-3)


@pytest.mark.parametrize("method", [ks.SOC(), ks.Sampled(400)], ids=["SOC", "Sampled"])
@torch.no_grad()
def test_bounds_on_state_and_control_match_a_discretised_model(method):
    A, B = np.array([[0.0, 1.0], [-4.0, -1.0]]), CART[1]
    system = ks.Controllability(A, B)
    goal, speed = ks.Interpolates(1.0, [[1.0, 0.0]]), ks.Bounded(upper=1.45, output=1)
    fit = create_layer(system, [goal, speed, ks.BoundedControl(system, -2.0, 5.0)], method=method)()

    steps = 500
    transition = expm(np.block([[A, B], [np.zeros((1, 3))]]) / steps)[:2]
    x, u = cp.Variable((2, steps + 1)), cp.Variable((1, steps))
    constraints = [
        x[:, 1:] == transition @ cp.vstack([x[:, :-1], u]),
        x[:, 0] == 0,
        x[:, -1] == [1, 0],
    ]
    constraints += [x[1] <= 1.45, u >= -2.0, u <= 5.0]
    expected = cp.Problem(cp.Minimize(cp.sum_squares(u) / steps), constraints).solve(cp.CLARABEL)
    assert fit.objective.item() == pytest.approx(expected, rel=1e-3)
    if method.hard:
        control = system.control(fit, TIMES)
        assert fit.certify().holds and 1.449 < fit(TIMES)[:, 1].max() < 1.45 + 1e-9
        assert -2.0 - 1e-8 < control.min() < -1.99 and 4.99 < control.max() < 5.0 + 1e-8


@torch.no_grad()
def test_smoothing_matches_the_kernel_and_extrapolates_without_control():
    A, B = SYSTEMS["cart"]
    t = np.array([0.2, 0.45, 0.7, 1.0])
    y = np.stack([np.sin(3 * t), 3 * np.cos(3 * t)], -1)
    gram = np.block([[compute_gramian(A, B, s, r) for r in t] for s in t])
    expected = 0.05 * y.ravel() @ np.linalg.solve(gram + 4 * 0.05 * np.eye(8), y.ravel())
    fit = create_layer(ks.Controllability(A, B), ridge=0.05)(t, y)
    assert fit.objective.item() == pytest.approx(expected, rel=5e-3)
    np.testing.assert_allclose(fit(3.0), expm(2 * A) @ fit(1.0).numpy(), rtol=1e-9)


@torch.no_grad()
def test_scipy_reproduces_the_state_of_two_controls():
    A, B = SYSTEMS["two controls"]
    system = ks.Controllability(A, B, pieces=16)
    constraints = [ks.Interpolates(1.0, [[0.0, 0.1, 0.0]]), ks.Bounded(upper=0.13, output=2)]
    fit = create_layer(system, constraints, method=ks.KSoS(30))()
    control = CubicSpline(TIMES, system.control(fit, TIMES))
    path = solve_ivp(lambda t, x: A @ x + B @ control(t), (0, 1), [0] * 3, rtol=1e-9, atol=1e-10)
    assert np.abs(path.y.T - fit(path.t).numpy()).max() < 1e-5 and path.y[2].max() < 0.131


@pytest.mark.parametrize("name", SYSTEMS)
@torch.no_grad()
def test_bounds_cover_every_function_of_the_basis(name):
    domain, cpu = ks.Box(0, 1), torch.device("cpu")
    system = ks.Controllability(*SYSTEMS[name], pieces=8, initial_scale=0.1)
    basis = build_basis(system.components(domain, cpu)[0].kernel, Sites(domain, cpu), None)
    t = 0.9 * torch.rand(1, 200, 1, dtype=torch.float64)
    for channel in range(basis.channels):
        for order in range(7):
            sizes = basis.sections(t, (order,), channel).norm(dim=-1)
            assert (sizes <= basis.bound((order,), channel, t, t) * (1 + 1e-9)).all()
        for order in [(0,), (1,)]:
            change = basis.sections(t, order, channel) - basis.sections(t + 0.05, order, channel)
            assert (change.norm(dim=-1) <= basis.modulus(order, channel, t, t + 0.1)).all()


@pytest.mark.parametrize("solver", ["torch", "cvxpylayers"])
def test_gradients_match_central_differences(solver):
    def fit_system(A, B, start, lower_bound, plan=None):
        system = ks.Controllability(A, B, initial_scale=1.0, pieces=6)
        lower_bound = ks.Bounded(lower=lower_bound, output=0, region=ks.Box(0.4, 0.7))
        constraints = [
            ks.Interpolates(0.0, start),
            lower_bound,
            ks.BoundedControl(system, upper=6.0),
        ]
        return system, create_layer(system, constraints, solver=solver)(plan=plan)

    def compute_loss(*arguments):
        system, fit = fit_system(*arguments, plan)
        return fit(TIMES[::800]).square().sum() + system.control(fit, 0.3)[0] + fit.objective

    arguments = ([[0.1, 1], [-2, -1]], [[0.1], [1]], [[0.1, -0.2]], 0.4)
    arguments = [torch.tensor(value, dtype=torch.float64) for value in arguments]
    plan = fit_system(*arguments)[1].plan
    assert_gradients(compute_loss, *arguments)


def test_a_batch_of_initial_states():
    system = ks.Controllability(*CART, initial_scale=1.0, pieces=12)
    starts = torch.tensor([[[0.0, 1.0]], [[-0.2, 2.0]]], dtype=torch.float64)
    layer = create_layer(system, [ks.Bounded(upper=0.2, output=0)])
    batch, single = (layer(constraints=ks.Interpolates(0.0, s)) for s in (starts, starts[1]))
    assert batch.certify().holds and system.control(batch, TIMES.float()).dtype == torch.float32
    torch.testing.assert_close(batch[1].to_module()(TIMES), single(TIMES), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("trigger_error", "message"),
    [
        (lambda: ks.Controllability(np.eye(2), [1, 0, 0]), "A must be"),
        (lambda: ks.Controllability(np.eye(2), [0, 0]), "not be zero"),
        (lambda: ks.Controllability(*CART, pieces=0), "pieces"),
        (lambda: create_layer(ks.Controllability(*CART, start=0.5))(), "start="),
        (lambda: create_layer(ks.Controllability(*CART), outputs=3)(), "outputs=2"),
        (lambda: create_layer(ks.Controllability(*CART), domain=ks.Box([0, 0], 1))(), "one input"),
        (lambda: create_layer(ks.Controllability(*CART), [ks.Convex()])(), "derivative"),
        (lambda: create_layer(ks.Controllability([[20.0]], [1]))(), "unstable"),
        (lambda: create_layer(ks.Controllability([[-1e6]], [1]))(), "features"),
        (
            lambda: create_layer(ks.Controllability(*CART), [ks.Interpolates(0, [[1, 0]])])(),
            "No function",
        ),
        (
            lambda: create_layer(
                s := ks.Controllability([[0]], [[1, 1]]), ks.BoundedControl(s, 0)
            )(),
            "indep",
        ),
    ],
)
def test_invalid_input_raises(trigger_error, message):
    with pytest.raises((ValueError, ks.TooLargeError, ks.InfeasibleError), match=message):
        trigger_error()


@pytest.mark.parametrize("kernel", [ks.Controllability(*CART), ks.Odd(ks.DivergenceFree())])
def test_modules_load_and_export(kernel):
    inputs = 1 if isinstance(kernel, ks.Controllability) else 2
    x, y = torch.rand(20, inputs, dtype=torch.float64), torch.randn(20, 2, dtype=torch.float64)
    layer = ks.ShapeConstrainedRegression(outputs=2, kernel=kernel, ridge=1e-2)
    module, other = layer(x, y).to_module(), layer(3 * x + 1, -y).to_module()
    other.load_state_dict(module.state_dict())
    torch.testing.assert_close(torch.export.export(other, (x,)).module()(x), module(x))

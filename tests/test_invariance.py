"""Balls, polytopes and the fields that keep a set invariant."""

import math

import numpy as np
import pytest
import torch
from field_reference import (
    assert_gradients,
    create_diagonal_kernel,
    create_gaussian_kernel,
    sample_polygon,
    sample_rotating_field,
    solve_field,
)
from scipy.integrate import solve_ivp

import torchksos as ks

SQUARE = [[0, 0], [1, 0], [1, 1], [0, 1]]
TRIANGLE = ks.Polytope([[-1, 0], [0, -1], [1, 1]], [0, 0, 1])


def create_layer(constraints, **options):
    settings = {"outputs": 2, "kernel": ks.Gaussian(0.6), "ridge": 1e-3, "intercept": False}
    return ks.ShapeConstrainedRegression(constraints, **settings | options)


def create_square_constraints():
    return [ks.Invariant(ks.Box(0, 1)), ks.Interpolates([0, 0], [0, 0])]


def test_hard_box_holds_and_is_nearly_optimal(device):
    x, y = sample_rotating_field(25, lower=0)
    fit = create_layer(create_square_constraints())(x.to(device), y.to(device))
    assert fit.domain == ks.Box([0, 0], [1, 1]) and fit.certify().holds
    points, inward = sample_polygon(SQUARE, 2001)
    assert (fit(points.to(device)).cpu() * inward).sum(-1).min() > -1e-9
    expected = solve_field(
        create_diagonal_kernel(create_gaussian_kernel(0.6)),
        x,
        y,
        1e-3,
        *sample_polygon(SQUARE, 60),
        zero_indices=[0],
    )
    assert fit.objective.item() == pytest.approx(expected, rel=5e-3)


@torch.no_grad()
def test_trajectories_stay_in_the_box_only_with_the_constraint():
    x, y = sample_rotating_field(25, lower=0)

    def measure_exit_distance(fit):
        starts = ks.Box([0, 0], [1, 1]).points(16).numpy().ravel()
        path = solve_ivp(
            lambda t, s: fit(s.reshape(-1, 2)).flatten(), (0, 5), starts, rtol=1e-10, atol=1e-12
        ).y
        return np.abs(path - path.clip(0, 1)).max()

    assert (
        measure_exit_distance(create_layer(create_square_constraints())(x, y))
        < 1e-8
        < 0.1
        < measure_exit_distance(create_layer([])(x, y))
    )


@pytest.mark.parametrize("shape", ["box", "triangle", "ellipse"])
def test_sampled_sets_match_cvxpy(shape, device):
    x, y = sample_rotating_field(25, lower=0)
    angles = torch.arange(24, dtype=torch.float64) * math.pi / 12
    circle, radii = torch.stack([angles.cos(), angles.sin()], -1), x.new_tensor([0.7, 0.3])
    region, (points, inward) = {
        "box": (ks.Box(0, 1), sample_polygon(SQUARE, 6)),
        "triangle": (TRIANGLE, sample_polygon([[0, 0], [1, 0], [0, 1]], 8)),
        "ellipse": (ks.Ball([0.5, 0.5], radii), (0.5 + radii * circle, -circle / radii)),
    }[shape]
    fit = create_layer([ks.Invariant(region)], method=ks.Sampled(24))(x.to(device), y.to(device))
    expected = solve_field(
        create_diagonal_kernel(create_gaussian_kernel(0.6)), x, y, 1e-3, points, inward
    )
    assert fit.objective.item() == pytest.approx(expected, rel=1e-3)
    assert fit.domain.contains(points).all() and not fit.certify().holds

    ksos_fit = create_layer([ks.Invariant(region)], method=ks.KSoS(24))(x.to(device), y.to(device))
    assert (ksos_fit(points.to(device)).cpu() * inward).sum(-1).min() > -1e-4


@pytest.mark.parametrize("solver", ["torch", "cvxpylayers"])
def test_gradients_of_the_hard_field(solver):
    x, y = sample_rotating_field(12, lower=0)
    options = {"domain": ks.Box(0, 1), "solver": solver}
    bandwidth, query = x.new_tensor([0.9, 1.1]), torch.rand(5, 2, dtype=torch.float64)
    plan = create_layer(create_square_constraints(), kernel=ks.Gaussian(bandwidth), **options)(
        x, y
    ).plan

    def compute_loss(x, y, bandwidth):
        layer = create_layer(create_square_constraints(), kernel=ks.Gaussian(bandwidth), **options)
        return layer(x, y, plan=plan)(query).square().sum()

    assert_gradients(compute_loss, x, y, bandwidth)


def test_cube_and_orthant_are_invariant():
    x, y = sample_rotating_field(30, lower=0, inputs=3)
    cube = create_layer([ks.Invariant(ks.Box(0, 1))], outputs=3, kernel=ks.Gaussian(1.0))(x, y)
    orthant = create_layer([ks.Invariant(ks.Box(0, math.inf))])(x[:, :2], y[:, :2])
    assert cube.certify().holds and orthant.certify().holds
    for axis in range(2):
        # The orthant's faces are unbounded, and clamping extends the constraint along them.
        far, near = 9 * torch.rand(500, 2).double(), torch.rand(500, 3).double()
        far[:, axis], near[:, axis] = 0, 1
        assert orthant(far)[:, axis].min() > -1e-9 and cube(near)[:, axis].max() < 1e-9


def test_an_interval_a_region_and_named_outputs():
    x, y = sample_rotating_field(25)
    line = ks.ShapeConstrainedRegression([ks.Invariant(ks.Ball(0, 0.5))])(x[:, 0], x[:, 0])
    assert line(-0.5) > -1e-9 and line(0.5) < 1e-9

    right = ks.Invariant(ks.Box(-1, 1), region=ks.Box([0.5, -1], [1, 1]), output=[2, 0])
    fit = create_layer([right], outputs=3)(x, y[:, [1, 1, 0]])
    assert fit([1.0, 0.3])[2] < 1e-9 and fit([0.8, 1.0])[0] < 1e-9
    assert fit([-1.0, 0.0])[2] < -0.1


@pytest.mark.parametrize(
    ("region", "face_count"),
    [
        (ks.Ball([0, 1], [2, 3]), 1),
        (ks.Ball([0] * 3), 1),
        (ks.Ball([0] * 6), 1),
        (ks.Polytope([[-1, 0], [0, -1], [1, 1], [2, 2], [1, 0], [0, 1]], [0, 0, 1, 2, 1, 7]), 3),
        (ks.Polytope([[-1, 0], [0, -1], [1, 1e-12]], [0, 0, 1]), 3),
        (ks.Polytope.around(ks.Box([0] * 4, [1e-9, 1, 1e6, 1]).points(16)), 8),
        (ks.Polytope.around(1e9 + 1e4 * np.vstack([np.eye(3), -np.eye(3)])), 8),
    ],
    ids=str,
)
def test_points_fill_a_set_and_normals_point_into_it(region, face_count):
    inside = region.points(400)
    assert (
        len(inside) == 400 and region.contains(inside).all() and len(region.faces()) == face_count
    )
    assert (np.array(ks.Box.around(inside).widths) > 0.75 * np.array(region.hull.widths)).all()
    for face in region.faces():
        points = face.region.points(30)
        assert len(points) == 30 and face.region.contains(points).all()
        assert not region.contains(points + 1e-3 * (points - inside.mean(0))).any()
        to_centre = inside.mean(0) - points
        products = [
            (n(points) if callable(n) else n) * to_centre[:, j] for j, n in face.inward.items()
        ]
        assert sum(products).min() > 0


def test_constraint_holds_on_a_ball_region():
    x, y = sample_rotating_field(40)
    ball = ks.Ball([0, 0], 0.5)
    layer = ks.ShapeConstrainedRegression([ks.NonNegative(region=ball)], method=ks.Sampled(200))
    fit = layer(x, y[:, 0])
    assert fit(ball.points(200)).min() > -1e-8 and fit([-0.9, 0.0]) < -0.3


@pytest.mark.parametrize(
    ("trigger_error", "message"),
    [
        (lambda: ks.Ball([0, 0], 0), "positive"),
        (lambda: ks.Ball([0, math.nan]), "finite"),
        (lambda: ks.Ball([0, 0], [1, 2, 3]), "one radius"),
        (lambda: ks.Polytope([[1, 0], [0, 1]], [1, 1]), "unbounded"),
        (lambda: ks.Polytope([[1], [-1]], [0, -1]), "empty"),
        (lambda: ks.Polytope([[1, 0], [-1, 0], [0, 1], [0, -1]], [0, 0, 1, 1]), "no interior"),
        (lambda: ks.Polytope([[1, 0]], [1, 1]), "offsets"),
        (lambda: ks.Polytope.around([[0, 0], [1, 1], [2, 2]]), "no interior"),
        (lambda: ks.Polytope(np.vstack([np.eye(20), -np.eye(20)]), np.ones(40)), "too many"),
        (lambda: ks.Invariant([0, 1]), "takes a Box"),
        (lambda: ks.Invariant(ks.Box([0, 0], [1, 0])), "interior"),
        (
            lambda: create_layer([ks.Invariant(TRIANGLE)])(*sample_rotating_field(9)),
            "Polytope.*KSoS",
        ),
        (
            lambda: create_layer([ks.Invariant(ks.Ball([0, 0]))])(*sample_rotating_field(9)),
            "Ball.*KSoS",
        ),
        (
            lambda: create_layer([ks.Invariant(ks.Ball([0] * 3))])(*sample_rotating_field(9)),
            "3 inputs",
        ),
        (
            lambda: create_layer([ks.Invariant(ks.Box(0, 1), output=0)])(*sample_rotating_field(9)),
            "outputs=2",
        ),
        (
            lambda: create_layer([ks.Invariant(ks.Box(0, 2))], domain=ks.Box(-1, 1))(
                *sample_rotating_field(9)
            ),
            "widen",
        ),
        pytest.param(
            lambda: create_layer([ks.Invariant(ks.Ball([0, 0], 2))], method=ks.Sampled(9))(
                *sample_rotating_field(9), domain=ks.Box(-1, 1)
            ),
            "widen",
        ),
    ],
)
def test_invalid_input_raises(trigger_error, message):
    with pytest.raises((ValueError, TypeError, ks.TooLargeError), match=message):
        trigger_error()

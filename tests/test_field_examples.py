"""The examples of the invariant field and of the underwater vehicle."""

import runpy
from pathlib import Path

import pytest
import torch
from matplotlib import pyplot

EXAMPLES = Path(__file__).parents[1] / "examples"


def load_example(name):
    return runpy.run_path(str(EXAMPLES / name))


def test_the_vehicle_stays_between_the_walls_and_scipy_reproduces_it(tmp_path):
    result = load_example("underwater_vehicle.py")["main"](["--output", str(tmp_path / "a.png")])
    assert (
        result["hard"]["proved"]
        and result["hard"]["violation"] < 1e-9
        and result["integration_error"] < 1e-5
    )
    assert not result["sampled"]["proved"] and result["sampled"]["violation"] > 0.01
    assert pyplot.imread(tmp_path / "a.png").std() > 0.05


def test_constraints_reduce_the_field_error(tmp_path):
    arguments = ["--draws", "8", "--points", "8", "48", "--timed", "1"]
    results = load_example("lotka_volterra.py")["main"](
        [*arguments, "--output", str(tmp_path / "a.png")]
    )
    unconstrained, sampled, squares, hard = (
        results[key]["quartiles"][1]
        for key in [("unconstrained", None), ("sampled", 48), ("kSoS", 48), ("hard", None)]
    )
    assert max(sampled[1], squares[1], hard[1]) < unconstrained[1]
    assert squares[2] < sampled[2] < unconstrained[2] and hard[2] < 1e-9
    assert pyplot.imread(tmp_path / "a.png").std() > 0.05


@pytest.mark.parametrize("ridge", [None, 1e-3])
@torch.no_grad()
def test_every_draw_solves_and_hard_trajectories_stay_inside(ridge, device):
    example = load_example("lotka_volterra.py")
    x, y = example["sample_velocities"](6, device)
    for points in example["POINTS"]:
        for name in ("sampled", "kSoS"):
            assert example["create_layer"](name, points, ridge)(x, y).ok.all()
    hard = example["create_layer"]("hard", ridge=ridge)(x, y)
    assert hard.certify().holds and example["measure_exit_distance"](hard, device) < 1e-9

"""The examples of quantiles, the convoy and the production function."""

import runpy
from pathlib import Path

import pytest
import torch
from matplotlib import pyplot


@pytest.fixture
def run(tmp_path):
    def run(name, *arguments):
        script, picture = Path(__file__).parents[1] / "examples" / name, tmp_path / "picture.png"
        result = runpy.run_path(str(script))["main"]([*arguments, "--output", str(picture)])
        assert pyplot.imread(picture).std() > 0.05
        return result

    yield run
    pyplot.close("all")


@pytest.mark.parametrize("name", ["engel_quantiles.py", "takeoff.py"])
def test_quantiles_rise_and_never_cross(run, name):
    fit = run(name, "--rows", "200")
    values = fit(fit.domain.points(1000))
    assert fit.certify().holds and values.shape == (1000, 5)
    assert values.diff(dim=0).min() > -1e-6 and values.diff(dim=1).min() >= 0


def test_the_convoy_keeps_its_distance(run):
    fit, errors = run("convoy.py")
    values = fit(torch.linspace(0, 60, 2000, dtype=torch.float64))
    assert values.diff(dim=1).max() < -5 + 1e-9 and values.diff(dim=0).min() > -1e-9
    assert fit.certify().holds and errors["constrained"] < errors["free"]


def test_the_production_function_is_concave(run):
    fit, errors = run("production.py")
    u, v = 1 + 9 * torch.rand(2, 2000, 2, dtype=torch.float64)
    assert (2 * fit((u + v) / 2) - fit(u) - fit(v)).min() > -1e-9
    assert fit.certify().holds and errors["constrained"] < errors["free"]

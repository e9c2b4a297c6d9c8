"""The Lightning scripts, each through a real Trainer."""

import runpy
from pathlib import Path

import pytest
import torch

import torchksos as ks

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)

    def run(script, options):
        result = runpy.run_path(str(EXAMPLES / f"{script}.py"))["main"](options.split())
        assert (tmp_path / f"{script}.png").stat().st_size
        return result

    return run


# Small sizes, and what must be true of the result even then.
SCRIPTS = {
    "learn_bandwidths": ("--size 30", lambda errors: errors["after"] < errors["before"]),
    "few_shot": ("--size 4 --batch-size 2", lambda errors: errors["increasing"] < 0.5),
    "option_prices": ("--size 2", lambda found: found == {"constrained": 0, "plain": 2}),
    "monotone_network": ("--size 20", lambda found: found["certified"] and found["rise"] < 1e-7),
    "constrained_head": ("--size 60", lambda found: found["fall"] < 1e-4 and found["error"] < 20),
    "survival_curve": ("--size 30", lambda found: found["certified"] and found["rise"] < 0),
    "normalising_flow": ("--size 16", lambda found: found["mass_error"] < 1e-3),
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_runs_on_cvxpylayers(script, run, monkeypatch):
    used, solve = set(), ks.CvxpyLayersSolver.run

    def recorded(*arguments):
        solution = solve(*arguments)
        used.add(solution.status.solver)
        return solution

    monkeypatch.setattr(ks.CvxpyLayersSolver, "run", recorded)
    sizes, check = SCRIPTS[script]
    assert check(run(script, f"{sizes} --epochs 1 --solver cvxpylayers"))
    assert used == {"cvxpylayers"}


@pytest.mark.parametrize("script", ["few_shot", "monotone_network", "constrained_head"])
def test_resuming_equals_training_on(script, run, monkeypatch):
    steps, step = [], torch.optim.Adam.step
    monkeypatch.setattr(torch.optim.Adam, "step", lambda *a, **k: steps.append(1) or step(*a, **k))
    sizes, check = SCRIPTS[script]
    run(script, f"{sizes} --epochs 2 --checkpoints whole")
    in_all = len(steps)
    run(script, f"{sizes} --epochs 1 --checkpoints parts")
    assert check(run(script, f"{sizes} --epochs 2 --checkpoints parts --resume"))
    assert len(steps) == 2 * in_all
    whole, parts = (
        [torch.load(path)["state_dict"] for path in sorted(Path(directory).glob("*/last.ckpt"))]
        for directory in ("whole", "parts")
    )
    assert whole
    # A fit's coefficients cancel, so they are not determined to this tolerance. Its inputs are.
    parts, whole = (
        [{k: v for k, v in state.items() if not k.startswith("predictor.")} for state in states]
        for states in (parts, whole)
    )
    torch.testing.assert_close(parts, whole, atol=1e-4, rtol=1e-4)

"""The examples on public tables."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot


def run_example(name, output_directory, *arguments):
    script, picture = (
        Path(__file__).parents[1] / "examples" / name,
        output_directory / "picture.png",
    )
    result = runpy.run_path(str(script))["main"]([*arguments, "--output", str(picture)])
    assert pyplot.imread(picture).std() > 0.05
    return result


def test_engel_learns_its_bandwidth_through_cvxpylayers(tmp_path, capsys):
    fit, tuning = run_example("engel.py", tmp_path, "--folds", "2", "--steps", "2")
    assert fit.status.solver == "cvxpylayers" and tuning.loss < tuning.history[0]
    assert "every constraint is proved" in capsys.readouterr().out
    food = fit(torch.linspace(0, 10_000, 2001, dtype=torch.float64))
    assert food.diff().min() > -1e-6 and food.diff(2).max() < 1e-6
    # The median household earns 884 francs and spends 583 on food.
    assert fit([884.0]).item() == pytest.approx(583, rel=0.05)


def test_auto_mpg_is_certified_and_beats_a_line(tmp_path):
    model, error = run_example("auto_mpg.py", tmp_path)
    assert len(model.certify()) == 3 and model.certify().holds
    assert error < 8


def test_dose_response_band_contains_a_logistic_fit(tmp_path):
    model = run_example("dose_response.py", tmp_path)
    # A four-parameter logistic curve, fitted by least squares, has these values.
    doses, expected = pd.DataFrame({"conc": [6.25, 9.0, 12.5]}), [1.43, 1.62, 1.77]
    lower, upper = model.predict_interval(doses).T
    assert (lower < expected).all() and (upper > expected).all() and model.certify().holds
    assert (upper - lower).max() < 0.2


def test_credit_score_is_certified_and_ranks_applicants(tmp_path):
    model, area_under_curve = run_example("credit_score.py", tmp_path)
    assert model.certify().holds and area_under_curve > 0.8


def test_claim_rates_reproduce_the_total_and_fall_with_age(tmp_path):
    model, table = run_example("claim_counts.py", tmp_path)
    rates = model.predict(table)
    assert rates @ table["Holders"] == pytest.approx(table["Claims"].sum(), rel=1e-4)
    assert np.diff(rates.reshape(16, 4)).max() < 0 and model.certify().holds

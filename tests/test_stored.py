"""What earlier releases saved still opens. generate_stored_files.py wrote the 0.2.0 files."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import stored_cases as cases
import torch
from torch.testing import assert_close

import torchksos as ks

STORED = Path(__file__).parent / "stored"
RELEASE = STORED / "0.2.0"
# A layer solves again, with today's covering and solver.
REFIT_TOLERANCE = {"atol": 2e-3, "rtol": 0}


@pytest.fixture(scope="module")
def objects():
    return ks.load(RELEASE / "objects.pt.xz")


@pytest.fixture(scope="module")
def states():
    return torch.load(RELEASE / "states.pt", weights_only=True)


@pytest.fixture(scope="module")
def expected():
    return torch.load(RELEASE / "expected.pt", weights_only=True)


@pytest.mark.parametrize("name", cases.REGRESSIONS)
def test_fit_keeps_its_values_and_its_certificate(objects, expected, name):
    fit, record = objects[name]["fit"], expected[name]
    assert_close(cases.observe_fit(fit, record["query"]), record["observed"])
    if record["verdicts"] is not None:
        assert [report.status for report in fit.certify()] == record["verdicts"]


@pytest.mark.parametrize("name", ["default", "matern quantiles", "batch", "ksos", "user kernel"])
def test_fit_keeps_its_gap_and_can_be_saved_again(objects, expected, name):
    fit, record = pickle.loads(pickle.dumps(objects[name]["fit"])), expected[name]
    assert_close(fit(record["query"]), record["observed"]["values"])
    # The relaxation has more points than it had, so its bound is tighter.
    assert (fit.gap >= 0).all() and (fit.gap <= record["gap"] + 1e-6 * fit.objective).all()


@pytest.mark.parametrize("name", cases.REGRESSIONS)
def test_module_predicts_what_it_did(objects, states, expected, name):
    state, record = states[name]["module"], expected[name]
    other = copy.deepcopy(objects["default"]["module"])
    other.load_state_dict(state)
    for module in (objects[name]["module"], other, ks.FittedFunction.from_state_dict(state)):
        assert_close(module(record["query"]), record["observed"]["values"])


@pytest.mark.parametrize("name", cases.REGRESSIONS)
def test_layer_fits_what_it_did(objects, states, expected, name):
    fresh, arguments, options = cases.REGRESSIONS[name]()
    fresh.load_state_dict(states[name]["layer"])
    layer, record = objects[name]["layer"], expected[name]
    assert_close(layer.state_dict(), fresh.state_dict())
    with torch.no_grad():
        values = layer(*arguments, **options, plan=objects[name]["plan"])(record["query"])
    assert_close(values, record["observed"]["values"], **REFIT_TOLERANCE)


@pytest.mark.parametrize("name", cases.SQUARES)
def test_sum_of_squares_keeps_its_results_and_parameters(objects, states, expected, name):
    assert_close(cases.observe_squares(objects[name]["result"]), expected[name])
    fresh, arguments = cases.SQUARES[name]()
    fresh.load_state_dict(states[name])
    layer = objects[name]["layer"]
    assert_close(*(cases.observe_squares(own(*arguments)) for own in (layer, fresh)))


def test_learnable_function_predicts_what_it_did(objects, states, expected):
    fresh = cases.make_network()
    fresh[1].theta.data.zero_()
    channels = fresh[1].to_module()
    fresh.load_state_dict(states["network"])
    channels.load_state_dict(states["channels"])
    for module in (objects["channels"], channels):
        assert_close(module(cases.X2), expected["network"])
    for network in (objects["network"], fresh):
        assert_close(network(cases.X2), expected["network"], **REFIT_TOLERANCE)


def test_other_objects_open(objects, expected):
    batch, ksos = expected["batch"], expected["ksos"]
    assert_close(objects["indexed fit"](batch["query"]), batch["observed"]["values"][1])
    assert_close(objects["indexed fit"].objective, batch["observed"]["objective"][1])
    assert objects["indexed fit"].certify().holds and objects["certificate"].holds
    assert_close(objects["squares"].sigma(), ksos["observed"]["sigma"])
    assert objects["tuning"].history == expected["tuning"]
    assert objects["search"].evaluations == 9
    assert type(objects["sharded"]) is ks.ShardedRegression
    assert [type(error) for error in objects["masked failure"]["fit"].errors] == [
        ks.InfeasibleError
    ]
    table = objects["additive table"]["fit"]
    assert table(cases.FRAME[["age", "area"]]).equal(table(cases.X2))


def test_pickle_opens_and_a_plain_load_does_not_misread_it(expected):
    record = expected["default"]
    for predict in map(ks.load(RELEASE / "default.pickle").get, ("fit", "module")):
        assert_close(predict(record["query"]), record["observed"]["values"])
    with pytest.raises((ImportError, AttributeError)):
        pickle.loads((RELEASE / "default.pickle").read_bytes())


@pytest.mark.parametrize("name", cases.ESTIMATORS)
def test_estimator_predicts_what_it_did(expected, name):
    estimator = ks.load(RELEASE / f"{name}.joblib")
    for own in (estimator, pickle.loads(pickle.dumps(estimator))):
        assert_close(cases.predict_rows(own), expected["estimators"][name])
        assert own.certify().holds
    assert estimator.get_params()["device"] == "cpu" and repr(estimator)


@pytest.mark.filterwarnings("ignore:Attribute 'kernel'")
def test_lightning_checkpoint_opens_after_conversion(expected):
    file = io.BytesIO()
    torch.save(ks.load(RELEASE / "lightning.ckpt"), file)
    model = cases.Calibrator.load_from_checkpoint(io.BytesIO(file.getvalue()), weights_only=True)
    assert_close(model(cases.X), expected["lightning"], **REFIT_TOLERANCE)


def assert_refit_matches(refit, query, expected):
    """Inside the domain only: the tangent magnifies the margin of the old covering."""
    inside_mask = refit.domain.contains(query[:, None])
    assert_close(refit(query)[inside_mask], expected[inside_mask], atol=1e-3, rtol=0)


FIRST_LAYERS = {
    "gaussian": lambda: cases.Layer([ks.Increasing(), ks.Bounded(upper=0.9)]),
    "matern": lambda: cases.Layer(
        [ks.Increasing()], kernel=ks.Matern(), loss=ks.Pinball([0.3, 0.7])
    ),
}


@pytest.mark.parametrize("name", FIRST_LAYERS)
def test_first_release_predicts_what_it_did(name):
    saved, query, fresh = (
        ks.load(STORED / "0.1.0.pt")[name],
        2 * cases.X - 0.5,
        FIRST_LAYERS[name](),
    )
    for module in (saved["module"], ks.FittedFunction.from_state_dict(saved["module_state"])):
        assert_close(module(query), saved["values"])
    fresh.load_state_dict(saved["layer_state"])
    for layer in (saved["layer"], fresh):
        assert_refit_matches(layer(cases.X, cases.Y), query, saved["values"])


def test_first_release_fit_keeps_its_certificate_and_its_plan():
    saved, query = ks.load(STORED / "0.1.0.pt")["gaussian"], 2 * cases.X - 0.5
    fit = saved["fit"]
    assert fit.certify().holds and 0 <= fit.gap <= saved["gap"] + 1e-8
    assert_close(fit(query), saved["values"])
    refit = saved["layer"](cases.X, cases.Y, plan=fit.plan)
    assert_refit_matches(refit, query, saved["values"])
    assert fit.objective - saved["gap"] <= refit.objective <= fit.objective

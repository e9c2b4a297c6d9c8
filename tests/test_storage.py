"""Format 2: every public class survives a round trip through plain, versioned data."""

import copy
import gc
import io
import pickle
import pickletools
import weakref
import zipfile

import joblib
import pytest
import safetensors.torch
import stored_cases as cases
import torch
from torch.nn.utils import parametrize
from torch.testing import assert_close

import torchksos as ks
import torchksos.sklearn
from torchksos.storage.layout import MODULE_INTERNALS

#: What a user must allow, or trust, to open a file that holds their own code.
USER_GLOBALS = [cases.RationalQuadratic, cases.SlopeLimit, cases.evaluate_floor, cases.bound_floor]


def save(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def list_library_globals(data):
    archive = zipfile.ZipFile(io.BytesIO(data))
    opcodes = pickletools.genops(archive.read("archive/data.pkl"))
    return {name for opcode, name, _ in opcodes if opcode.name == "GLOBAL" and "torchksos" in name}


def round_trip(value):
    data = save(value)
    assert list_library_globals(data) <= {"torchksos restore"}
    with torch.serialization.safe_globals(USER_GLOBALS):
        return torch.load(io.BytesIO(data), weights_only=True)


def describe_modules(model):
    """Each module's type, state and plain attributes, to compare with a restored one's."""
    plain = (int, float, str, tuple, ks.Box, ks.TorchSolver, ks.AutoSolver)
    return [
        (path, type(module), module.training, [name for name, _ in module.named_parameters()])
        + tuple(sorted((k, v) for k, v in attributes if isinstance(v, plain) and k[0] != "_"))
        for path, module in model.named_modules()
        for attributes in [[(k, getattr(module, k)) for k in set(dir(module))]]
    ]


def define_table():
    x = torch.cat([torch.rand(60, 2), torch.arange(60)[:, None] % 3], 1).double()
    layer, y = cases.Layer([ks.Increasing(0)]), x[:, 0] * x[:, 1] + x[:, 2]
    ks.tune_table(layer, x, y, interactions=[(0, 1)], level_counts={2: 3})
    return layer, (x, y), {}


SKEWED_X = (8 * cases.X).exp()
#: With the types that 0.2.0 did not have.
REGRESSIONS = cases.REGRESSIONS | {
    "given warp": lambda: cases.define_curve(
        [ks.Increasing()], SKEWED_X, kernel=None, warp=ks.Warp.from_samples(SKEWED_X)
    ),
    "chosen warp": lambda: (cases.Layer([ks.Increasing()]), (SKEWED_X, cases.X), {}),
    "tweedie": lambda: cases.define_curve([ks.Increasing()], y=cases.Y.exp(), loss=ks.Tweedie(1.3)),
    "tensor matern": lambda: cases.define_surface(kernel=ks.Matern(1.5, 2.0)),
    "convex surface": lambda: cases.define_surface([ks.Convex()]),
    "distribution": lambda: cases.define_curve([ks.Increasing(), ks.Interpolates([0, 1], [0, 1])]),
    "table": define_table,
}


@pytest.fixture(scope="module", params=REGRESSIONS)
def regression(request):
    torch.manual_seed(0)
    layer, arguments, options = REGRESSIONS[request.param]()
    fit = cases.perturb_parameters(layer)(*arguments, **options)
    return layer, fit, cases.make_query(fit)


def test_layer_round_trip(regression):
    layer = regression[0]
    restored = round_trip(layer)
    assert repr(restored) == repr(layer) and describe_modules(restored) == describe_modules(layer)
    assert_close(restored.state_dict(), layer.state_dict(), atol=0, rtol=0)
    for original, module in zip(layer.modules(), restored.modules()):
        assert set(vars(original)) - set(vars(module)) <= MODULE_INTERNALS


def test_fit_with_a_graph_round_trip(regression):
    _, fit, query = regression
    observed = cases.observe_fit(fit, query)
    for restored in (round_trip(fit), copy.deepcopy(fit), fit.detach()):
        assert_close(cases.observe_fit(restored, query), observed)
        assert not restored(query).requires_grad and restored.status == fit.status
        assert_close(restored.gap, fit.gap, equal_nan=True)
        assert list(map(repr, restored.errors)) == list(map(repr, fit.errors))
    if fit._posterior is not None:
        assert_close(round_trip(fit).predict_interval(query), fit.predict_interval(query))
    if not isinstance(regression[0].kernel, cases.RationalQuadratic):
        assert repr(round_trip(fit).certify()) == repr(fit.certify())


def test_module_round_trip(regression):
    _, fit, query = regression
    module = fit.to_module()
    model = torch.nn.ModuleDict({"curve": module})
    state = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
    for restored in (round_trip(module), ks.FittedFunction.from_state_dict(state, "curve.")):
        assert_close(restored(query), fit(query))
        assert repr(restored) == repr(module) and restored.schema == module.schema


@pytest.mark.parametrize("name", cases.SQUARES)
def test_sum_of_squares_round_trip(name):
    layer, arguments = cases.SQUARES[name]()
    result = cases.perturb_parameters(layer)(*arguments)
    for restored in (round_trip(result), copy.deepcopy(result), round_trip(layer)(*arguments)):
        assert_close(cases.observe_squares(restored), cases.observe_squares(result))


def test_learnable_function_round_trip():
    function = cases.make_network()[1]
    for module in (function, function.to_module()):
        restored = round_trip(module)
        assert describe_modules(restored) == describe_modules(module)
        assert_close(restored(cases.X2), module(cases.X2))
    conditional = ks.ConditionalShapeConstrainedFunction([ks.Increasing()], cases.LINE, 2, 3)
    x, context = torch.rand(4, 5), torch.randn(4, 2)
    for module in (conditional, conditional.to_module()):
        assert_close(round_trip(module)(x, context), module(x, context))


@pytest.mark.parametrize("name", cases.ESTIMATORS)
def test_estimator_round_trip(name, tmp_path):
    estimator = cases.ESTIMATORS[name]()
    joblib.dump(estimator, tmp_path / "model")
    loaded = joblib.load(tmp_path / "model"), ks.load(tmp_path / "model")
    for restored in (round_trip(estimator), copy.deepcopy(estimator), *loaded):
        assert_close(cases.predict_rows(restored), cases.predict_rows(estimator))
        assert repr(restored) == repr(estimator) and restored.certify().holds


PUBLIC_CLASSES = {
    name: getattr(module, name)
    for module in (ks, torchksos.sklearn)
    for name in module.__all__
    if isinstance(getattr(module, name), type)
}


@pytest.fixture(scope="module")
def examples():
    """By type, an instance from inside the cases, for the classes whose constructors need input."""
    found = {}

    class Collector(pickle.Pickler):
        def reducer_override(self, value):
            found.setdefault(type(value), value)
            return NotImplemented

    layer = cases.Layer([ks.Increasing()])
    fit = layer(cases.X, cases.Y)
    results = [
        own(*arguments) for own, arguments in (define() for define in cases.SQUARES.values())
    ]
    Collector(io.BytesIO()).dump(
        [
            [define()[0] for define in REGRESSIONS.values()],
            ks.tune_table(cases.Layer(), cases.X2, cases.Y2),
            [fit, fit.certify(), *results, cases.make_network()],
            ks.tune(layer, cases.X, cases.Y, folds=2, steps=0, scan=False, progress=False),
            ks.minimise(lambda x: x.square().sum(), cases.LINE, samples=8, rounds=1),
            ks.ConditionalShapeConstrainedFunction([ks.Increasing()], cases.LINE, 2, 3),
        ]
    )
    return found


@pytest.mark.parametrize("name", PUBLIC_CLASSES)
def test_every_public_class_is_stored_as_plain_data(examples, name):
    cls = PUBLIC_CLASSES[name]
    original = examples[cls] if cls in examples else cls()
    for restored in (round_trip(original), copy.deepcopy(original), copy.copy(original)):
        assert type(restored) is cls and set(vars(original)) <= set(dir(restored))
        if isinstance(original, torch.nn.Module):
            assert describe_modules(restored) == describe_modules(original)
            assert all(map(torch.is_tensor, restored.state_dict().values()))


def test_a_stored_plan_gives_the_same_fit():
    layer, arguments, _ = cases.REGRESSIONS["default"]()
    fit = layer(*arguments)
    assert_close(layer(*arguments, plan=round_trip(fit.plan))(cases.X), fit(cases.X))


@pytest.mark.parametrize(
    "duplicate", [round_trip, copy.deepcopy, lambda v: pickle.loads(pickle.dumps(v))]
)
def test_parameters_keep_their_sharing(duplicate):
    bound, kernel = cases.make_parameter(0.8), ks.Gaussian()
    layers = [cases.Layer([ks.Bounded(upper=bound)], kernel=kernel).eval() for _ in range(2)]
    kernel.requires_grad_(False)
    first, second, restored_bound = duplicate([*layers, bound])
    assert first.kernel is second.kernel and first.kernel is not kernel
    assert first.constraints[0].upper is second.constraints[0].upper is restored_bound
    assert restored_bound.requires_grad and not first.kernel.bandwidth.theta.requires_grad
    assert not any(module.training for module in first.modules())


def test_a_layer_that_changed_after_construction_is_restored_as_it_is():
    slope = cases.make_parameter(0.1)
    layer = cases.Layer([ks.Increasing(0, min_slope=slope)], kernel=ks.Additive())
    layer.domain, layer.head = cases.SQUARE, torch.nn.Linear(2, 1)
    slope.data.fill_(-0.01)
    restored = round_trip(layer)
    assert_close(restored.state_dict(), layer.state_dict())
    assert restored.domain == cases.SQUARE


def test_deepcopy_keeps_hooks_and_parametrisations():
    layer = cases.Layer([ks.Bounded(upper=cases.make_parameter(0.5))])
    parametrize.register_parametrization(layer.constraints[0], "upper", torch.nn.Softplus())
    layer.register_forward_hook(lambda module, arguments, fit: "hooked")
    duplicate = copy.deepcopy(layer)
    assert duplicate(cases.X, cases.Y) == "hooked"
    assert duplicate.constraints[0].upper == layer.constraints[0].upper > 0.9


@pytest.mark.filterwarnings("ignore")
def test_lightning_checkpoint_loads_with_weights_only(tmp_path):
    model = cases.train_calibrator(tmp_path / "model.ckpt")
    restored = cases.Calibrator.load_from_checkpoint(tmp_path / "model.ckpt", weights_only=True)
    assert_close(restored(cases.X), model(cases.X))


@pytest.mark.parametrize(
    "options", [{}, {"loss": ks.Pinball(0.5)}, {"loss": ks.Huber(0.1), "method": ks.KSoS(10)}]
)
def test_a_stored_fit_holds_no_samples(options):
    table = torch.rand(3000, 2, dtype=torch.float64)
    x, y = table.T
    pin = ks.Interpolates(x[:1], y[:1] * 0 + 0.5)
    layer = cases.Layer([ks.Increasing(), pin], solver="torch", **options)
    fit = layer(x, y)
    for data in (save(fit), save(layer), pickle.dumps(fit.detach())):
        assert len(data) < table.nbytes
        assert not any(value.numpy().tobytes() in data for value in table[5:25].flatten())


def test_detach_releases_the_graph():
    y = cases.Y.clone().requires_grad_()
    fit, reference = cases.Layer([ks.Increasing()])(cases.X, y).detach(), weakref.ref(y)
    del y
    gc.collect()
    assert reference() is None and fit.gap >= 0


def test_a_later_format_or_type_is_refused():
    with pytest.raises(ValueError, match="format 3.*upgrade"):
        ks.restore(3, "Box", {})
    with pytest.raises(ValueError, match="'Teapot'.*upgrade"):
        ks.restore(2, "Teapot", {})


def test_a_cast_state_and_an_unzipped_file_are_refused(tmp_path):
    module = cases.Layer()(cases.X, cases.Y).to_module()
    with pytest.raises(ValueError, match="cast to torch.float16"):
        module.load_state_dict({key: value.half() for key, value in module.state_dict().items()})
    torch.save(module, tmp_path / "module.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match="_use_new_zipfile_serialization"):
        ks.load(tmp_path / "module.pt")


def test_a_wrong_prefix_lists_the_right_ones():
    model = torch.nn.Sequential(cases.Layer()(cases.X, cases.Y).to_module())
    with pytest.raises(KeyError, match=r"\['0\.'\]"):
        ks.FittedFunction.from_state_dict(model.state_dict())


def test_a_kernel_with_a_function_attribute_needs_a_module_to_load_into():
    def fit_module(y):
        kernel = cases.RationalQuadratic()
        kernel.transform = torch.tanh
        return cases.Layer(kernel=kernel)(cases.X, y).to_module()

    source, other = fit_module(cases.Y), fit_module(-cases.Y)
    with pytest.raises(ValueError, match="RationalQuadratic.*load_state_dict"):
        ks.FittedFunction.from_state_dict(source.state_dict())
    other.load_state_dict(source.state_dict())
    assert_close(other(cases.X), source(cases.X))


def test_a_state_loads_onto_the_device_of_the_module(device):
    source = cases.Layer([ks.Bounded(0.2)])(cases.X, cases.Y).to_module()
    other = cases.Layer()(cases.X.to(device), cases.X.to(device)).to_module()
    other.load_state_dict(source.state_dict())
    assert_close(other(cases.X.to(device)), source(cases.X).to(device))

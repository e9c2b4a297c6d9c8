"""A fit as a snapshot, and the plain module made from it."""

import copy
import io
import pickle

import pytest
import torch
from torchdiffeq import odeint, odeint_adjoint

import torchksos as ks

LINE, SQUARE = ks.Box(0, 1), ks.Box([0, 0], [1, 1])


def fitted(constraints=None, *, batch=(), inputs=1, rows=20, device="cpu", **options):
    x = torch.rand(*batch, rows, inputs, dtype=torch.float64, device=device)
    y = (3 * x).sin().sum(-1) + 0.1 * torch.randn_like(x[..., 0])
    constraints = [ks.Increasing(0)] if constraints is None else constraints
    options = {"domain": ks.Box([0] * inputs, 1), "solver": "torch", **options}
    return ks.ShapeConstrainedRegression(constraints, **options)(x, y)


def queries(*shape):
    return 1.6 * torch.rand(*shape, dtype=torch.float64) - 0.3


KINDS = {
    "bounded": lambda: fitted([ks.Increasing(), ks.Bounded(0.2, 0.8)]),
    "rough batch": lambda: fitted(batch=(2,), kernel=ks.Matern(2.5)),
    "quantiles": lambda: fitted([ks.Concave()], loss=ks.Pinball([0.2, 0.8])),
    "additive": lambda: fitted([ks.Convex(0), ks.Increasing(1)], inputs=4, kernel=ks.Additive()),
    "two inputs": lambda: fitted(inputs=2),
}


@pytest.fixture(params=KINDS, scope="module")
def fit(request):
    torch.manual_seed(0)
    return KINDS[request.param]()


def test_copies_predict_alike(fit):
    x, module = queries(30, fit.domain.inputs), fit.to_module()
    for original in (fit.detach(), module):
        for twin in (original, copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
            assert twin(x).equal(fit(x)) and not twin(x).requires_grad
    assert pickle.loads(pickle.dumps(fit.detach())).certify().holds


def test_exports_with_any_number_of_rows(fit):
    example, rows = (queries(5, fit.domain.inputs),), ({0: torch.export.Dim("rows")},)
    file = io.BytesIO()
    torch.export.save(torch.export.export(fit.to_module(), example, dynamic_shapes=rows), file)
    x = queries(70, fit.domain.inputs)
    torch.testing.assert_close(torch.export.load(file).module()(x), fit(x))


def test_derivatives_match_autograd_and_differences_inside_and_outside(fit):
    fit = fit[0] if fit.batch_shape else fit
    inputs = fit.domain.inputs
    x, eye = queries(40, inputs).requires_grad_(), torch.eye(inputs, dtype=torch.long)

    def total(values):
        return values.reshape(len(x), -1).sum(1)

    (slopes,) = torch.autograd.grad(fit(x).sum(), x, create_graph=True)
    (bends,) = torch.autograd.grad(slopes[:, 0].sum(), x)
    for axis in range(inputs):
        step = 1e-5 * eye[axis].double()
        difference = total(fit(x + step) - fit(x - step)) / 2e-5
        torch.testing.assert_close(slopes[:, axis], difference, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(total(fit.derivative(x, eye[axis])), slopes[:, axis])
        torch.testing.assert_close(total(fit.derivative(x, eye[0] + eye[axis])), bends[:, axis])


def test_a_rough_kernel_refuses_high_derivatives():
    with pytest.raises(ks.UnsupportedError, match="smoother"):
        fitted([ks.NonNegative()], kernel=ks.Laplace()).derivative(0.5, 2)


@pytest.mark.parametrize("kernel", [ks.Gaussian, ks.Matern])
def test_indexing_and_broadcasting(kernel):
    fit = fitted([ks.Bounded(upper=0.5 + torch.rand(2, 3))], batch=(2, 3), kernel=kernel())
    x = queries(4, 1, 3, 3, 1)
    values = fit(x)
    assert values.shape == (4, 2, 3, 3) and len(fit) == 2
    for i, row in enumerate(fit):
        for j in range(3):
            torch.testing.assert_close(row[j](x[:, 0, j]), values[:, i, j])
            assert fit[i, j].objective == fit.objective[i, j]
            assert fit[i, j].intercept == fit.intercept[i, j]
    shared = x[0, 0, 0]
    torch.testing.assert_close(fit[:, [2, 0]](shared), fit(shared[:, 0])[:, [2, 0]])
    assert fit[1].certify()[0].proved.shape == (3,)
    with pytest.raises(ValueError, match="do not broadcast"):
        fit(queries(2, 5, 1))


def test_query_shapes_and_dtypes():
    one, two = fitted(), fitted(inputs=2)
    assert one(0.5).shape == () and one([0.1, 0.2]).shape == (2,) and one([]).shape == (0,)
    assert two([0.1, 0.2]).shape == () and two(torch.rand(2, 2, 2)).shape == (2, 2)
    assert one(torch.rand(3)).dtype == torch.float32
    assert one(torch.tensor([0, 1])).dtype == one(torch.rand(3).double().numpy()).dtype
    with pytest.raises(ValueError, match=r"\(\.\.\., M, 2\)"):
        two(torch.rand(3))
    with pytest.raises(ValueError, match="NaN"):
        one(torch.nan)


def test_a_later_step_does_not_change_a_fit():
    upper = torch.nn.Parameter(torch.tensor(0.5))
    layer = ks.ShapeConstrainedRegression([ks.Bounded(upper=upper)], solver="torch")
    fit, x = layer(torch.rand(20), torch.rand(20)), queries(20)
    before = fit(x), fit.bandwidth, fit.ridge, fit.objective
    for parameter in layer.parameters():
        parameter.data -= 0.3
    assert all(map(torch.equal, before, (fit(x), fit.bandwidth, fit.ridge, fit.objective)))
    assert fit.certify().holds


@pytest.mark.parametrize("kernel", [ks.Gaussian, ks.Matern])
def test_state_loads_into_the_module_of_another_fit(kernel):
    source = fitted([ks.Concave(), ks.Bounded(upper=0.9)], batch=(3,), kernel=kernel(bandwidth=0.1))
    other = fitted([], rows=9, kernel=kernel(), domain=ks.Box(-5, 5), loss=ks.Pinball([0.3, 0.6]))
    file = io.BytesIO()
    torch.save(torch.nn.Sequential(source.to_module()).state_dict(), file)
    model, x = torch.nn.Sequential(other.to_module()), queries(30)
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert model(x).equal(source(x))
    assert other(x).shape == (30, 2)


def plane(kernel):
    return lambda width: (2, kernel(ks.Gaussian(width)))


# From a bandwidth, or a rate, to the number of inputs and a kernel with two outputs.
SPECIAL = {
    "curl-free": plane(ks.CurlFree),
    "odd divergence-free": plane(lambda kernel: ks.Odd(ks.DivergenceFree(kernel))),
    "even": plane(ks.Even),
    "sum": lambda width: (1, ks.Cauchy(width) + 2 * ks.Polynomial(2) + ks.Exponential()),
    "control": lambda rate: (1, ks.Controllability([[0, 1], [-rate, 0]], [[0], [1]], pieces=4)),
}


@pytest.mark.parametrize("name", SPECIAL)
def test_other_kernels_load_and_export(name):
    def fitted_on(width, end):
        inputs, kernel = SPECIAL[name](width)
        x = end * torch.rand(12, inputs, dtype=torch.float64)
        layer = ks.ShapeConstrainedRegression(outputs=2, kernel=kernel, ridge=1e-3, solver="torch")
        return layer(x, torch.randn(12, 2)), x

    (source, x), module = fitted_on(0.7, 1.0), fitted_on(1.5, 0.6)[0].to_module()
    file = io.BytesIO()
    torch.save(source.to_module().state_dict(), file)
    module.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    exported = torch.export.export(module, (x[:5],), dynamic_shapes=({0: torch.export.Dim("n")},))
    for twin in (module, exported.module()):
        torch.testing.assert_close(twin(x), source(x))


def test_state_replaces_the_kernel():
    source, module = fitted(kernel=ks.Matern(2.5)), fitted(kernel=ks.Cauchy()).to_module()
    module.load_state_dict(source.to_module().state_dict())
    x = queries(30)
    assert module(x).equal(source(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_conversion_keeps_the_predictions(dtype, device):
    fit, x = fitted(ridge=1e-7), queries(30).to(dtype)
    model = torch.nn.Sequential(fit.to_module()).to(device, dtype)
    torch.testing.assert_close(model(x.to(device)).cpu(), fit(x))
    assert model(0.5).dtype == dtype


def test_module_is_the_field_of_an_ode():
    """Fitted to a rotation, its flow and the flow's gradients are the rotation's."""
    x = ks.Box([-1, -1], [1, 1]).points(81)
    rate = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    layer = ks.ShapeConstrainedRegression(outputs=2, ridge=1e-7, solver="torch")
    fit = layer(x, rate * torch.stack([-x[:, 1], x[:, 0]], 1))
    start = torch.tensor([0.5, 0.0], dtype=torch.float64, requires_grad=True)
    times = torch.tensor([0.0, 1.0], dtype=torch.float64)
    sin, cos = times[1].sin(), times[1].cos()
    options = {"method": "rk4", "options": {"step_size": 0.1}}

    def check(path, inputs, expected):
        torch.testing.assert_close(path[1], 0.5 * torch.stack([cos, sin]), atol=1e-3, rtol=0)
        gradients = torch.cat([g.reshape(-1) for g in torch.autograd.grad(path[1, 1], inputs)])
        torch.testing.assert_close(gradients, torch.stack(expected), atol=3e-3, rtol=0)

    for solve in (odeint, odeint_adjoint):
        check(solve(fit.to_module(), start, times, **options), [start], [sin, cos])
    field = fit.to_module(differentiable=True)
    path = odeint_adjoint(field, start, times, adjoint_params=field.buffers(), **options)
    check(path, [start, rate], [sin, cos, 0.5 * cos])


def test_a_field_of_one_input_moves_each_entry():
    x = torch.linspace(0, 1, 20).double()
    field = ks.ShapeConstrainedRegression([ks.Decreasing()], solver="torch")(x, -x).to_module()
    for state in (x[3], x, x[:, None], x.view(4, 5)):
        torch.testing.assert_close(field(0.0, state), -state, atol=5e-3, rtol=0)
    with pytest.raises(ValueError, match="outputs=2"):
        fitted(inputs=2).to_module()(0.0, torch.rand(2))

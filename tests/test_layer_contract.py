"""What every layer must survive inside a network, after a forward and a backward pass."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import torchksos as ks

GRID = torch.linspace(0, 1, 24).unsqueeze(-1)


class Network(nn.Module):
    """A layer between two ordinary operations. It maps numbers `(2, 24)` to a tensor."""

    def __init__(self, layer, call):
        super().__init__()
        self.gain, self.layer, self.call = nn.Parameter(torch.tensor(1.5)), layer, call

    def forward(self, y):
        grid = GRID.to(y)
        return 2 * self.call(self.layer, grid, self.gain * y)


def curves(layer, grid, y):
    return layer(grid, y)(1.2 * grid - 0.1)


def quantiles(layer, grid, y):
    return curves(layer, grid, y).mT


def logits(layer, grid, y):
    return curves(layer, grid, y.sigmoid())


def activations(layer, grid, y):
    return layer(y.sort().values.T).T


def conditional_curves(layer, grid, y):
    return layer(3 * grid[:, 0] - 1, y)


def mixed_curves(layer, grid, y):
    weights = torch.stack([y, -y], -1).softmax(-1)
    return layer(grid, y, mixture=weights)(grid, mixture=weights[:, :1])


def minima(layer, grid, y):
    found = layer(grid[::2], y[:, ::2])
    return torch.stack([found.value, found.point[:, 0]])


def transported(layer, grid, y):
    transport = layer(grid, y.unsqueeze(-1))
    return transport.map(grid)[..., 0] + transport.cost.unsqueeze(-1)


def densities(layer, grid, y):
    return layer(y.unsqueeze(-1))(2 * grid - 1)


def finite(values):
    return values.isfinite().all()


def non_negative(values):
    return values.min() >= 0


def regression(constraints=(), **options):
    constraints = [ks.Increasing(), *constraints]
    return ks.ShapeConstrainedRegression(constraints, domain=ks.Box(0, 1), **options)


def increases(values):
    return values.diff().min() >= -2 * torch.finfo(values.dtype).eps * values.abs().max()


# A new layer, how to call it, and what its result must satisfy.
LAYERS = {
    "regression": (lambda: regression([ks.Bounded(upper=torch.tensor(0.5))]), curves, increases),
    "cvxpylayers": (lambda: regression(solver="cvxpylayers"), curves, increases),
    "warm quantiles": (
        lambda: regression(loss=ks.Pinball([0.3, 0.7]), solver="torch", warm_start=True),
        quantiles,
        increases,
    ),
    "logistic": (lambda: regression(loss=ks.Logistic(), solver="torch"), logits, increases),
    "warp": (lambda: regression(warp=ks.Warp([0.1], [0.2], [[1.0]], [1.0])), curves, increases),
    "function": (
        lambda: ks.ShapeConstrainedFunction([ks.Increasing()], ks.Box(-1, 1), channels=2),
        activations,
        increases,
    ),
    "conditional": (
        lambda: ks.ConditionalShapeConstrainedFunction(
            [ks.Increasing()], ks.Box(0, 1), 24, components=3, hidden_features=[4]
        ),
        conditional_curves,
        increases,
    ),
    "mixture": (lambda: regression(components=2), mixed_curves, increases),
    "minimum": (lambda: ks.GlobalMinimum(solver="torch"), minima, finite),
    "transport": (lambda: ks.OptimalTransport(12, solver="torch", learn=True), transported, finite),
    "squares": (lambda: ks.SumOfSquaresRegression(centres=5, solver="torch"), curves, non_negative),
    "density": (lambda: ks.SumOfSquaresDensity(centres=5, solver="torch"), densities, non_negative),
}


def build(name):
    make, call, _ = LAYERS[name]
    return Network(make(), call)


def data():
    generator = torch.Generator().manual_seed(0)
    return (5 * GRID.T - 1).sin() + 0.2 * torch.randn(2, len(GRID), generator=generator)


@pytest.fixture(params=LAYERS, scope="module")
def name(request):
    return request.param


@pytest.fixture(scope="module")
def trained(name):
    """A network whose parameters have all moved, fresh from a backward pass, and its result."""
    torch.manual_seed(0)
    network = build(name)
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    result = network(data())
    result.square().sum().backward()
    return network, result.detach()


def assert_same(result, expected, tolerance=1e-5):
    torch.testing.assert_close(result, expected, atol=tolerance, rtol=tolerance, check_dtype=False)


def gradients(network, result):
    return torch.autograd.grad(result.square().sum(), list(network.parameters()))


def test_single_precision_keeps_the_shape(name, trained):
    _, result = trained
    assert result.dtype == torch.float32 and LAYERS[name][2](result)


def test_every_parameter_gets_a_gradient(trained):
    assert all(p.grad.isfinite().all() and p.grad.any() for p in trained[0].parameters())


def test_copies(trained):
    network, result = trained
    for twin in (copy.deepcopy(network), pickle.loads(pickle.dumps(network))):
        assert_same(twin(data()), result)
        twin.gain.data += 1
    assert_same(network(data()), result)


def test_state_dict(name, trained):
    network, result = trained
    file, twin = io.BytesIO(), build(name)
    torch.save(network.state_dict(), file)
    with torch.no_grad():
        assert not twin(data()).allclose(result)
        twin.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert_same(twin(data()), result)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_to(trained, dtype, device):
    network, result = trained
    moved = copy.deepcopy(network).to(device, dtype)(data().to(device, dtype))
    assert moved.dtype == dtype and moved.device.type == device
    assert_same(moved.cpu(), result, 1e-4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(trained, mode):
    network, result = trained
    with mode():
        plain = network(data())
    assert not plain.requires_grad
    assert_same(plain, result)
    # Nothing that was cached in that mode may reach a later backward pass.
    assert_same(gradients(network, network(data())), [p.grad for p in network.parameters()], 1e-3)


def test_autocast(name, trained, device):
    network, result = trained
    moved = copy.deepcopy(network).to(device)
    with torch.autocast(device, torch.bfloat16):
        assert_same(moved(data().to(device)).cpu(), result, 1e-4)
        half = moved(data().to(device, torch.bfloat16))
    assert half.dtype == torch.bfloat16 and LAYERS[name][2](half)
    assert all(gradient.isfinite().all() for gradient in gradients(moved, half))


def test_compile(trained):
    network, result = trained
    torch.compiler.reset()
    compiled = torch.compile(network, backend="aot_eager")
    assert_same(compiled(data()), result)
    assert_same(gradients(network, compiled(data())), [p.grad for p in network.parameters()], 1e-3)
    with torch.inference_mode():
        assert_same(compiled(data()), result)


def test_double_backward_is_right_or_raises(trained):
    network = copy.deepcopy(trained[0]).double()
    parameters = list(network.parameters())
    direction = [torch.randn_like(parameter) for parameter in parameters]

    def slope(**options):
        found = torch.autograd.grad(network(data().double()).square().sum(), parameters, **options)
        return sum((g * d).sum() for g, d in zip(found, direction))

    try:
        bends = torch.autograd.grad(slope(create_graph=True), parameters)
    except RuntimeError as error:
        assert "second derivatives" in str(error)
        return
    slopes = []
    for step in (1e-5, -2e-5):
        for parameter, change in zip(parameters, direction):
            parameter.data += step * change
        slopes.append(slope().item())
    bend = sum((b * d).sum() for b, d in zip(bends, direction)).item()
    assert bend == pytest.approx((slopes[0] - slopes[1]) / 2e-5, rel=1e-2)

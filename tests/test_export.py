"""Solver-free modules under vmap, torch.compile, torch.export and ONNX."""

import onnxruntime
import pytest
import torch
from torch import nn

import torchksos as ks

DOMAIN = ks.Box(-1, 1)


class Network(nn.Module):
    """One function in two places, and a conditional function."""

    def __init__(self):
        super().__init__()
        activation = ks.ShapeConstrainedFunction([ks.Increasing(), ks.Bounded(-2, 2)], DOMAIN, 2)
        activation.theta.data.normal_()
        self.encoder = nn.Sequential(activation, nn.Linear(2, 2), activation)
        self.head = ks.ConditionalShapeConstrainedFunction(
            [ks.Convex()], DOMAIN, 2, components=2, hidden_features=[4]
        )

    def forward(self, x):
        return self.head(x, self.encoder(x))


def build_network():
    return ks.export_model(Network())


def build_convex_surface():
    x = ks.Box([-1, -1], [1, 1]).points(36)
    constraints = [ks.Convex(), ks.Bounded(upper=4)]
    return ks.ShapeConstrainedRegression(constraints)(x, x.square().sum(1)).to_module()


def build_matern_channels():
    kernel = ks.Matern(bandwidth=1.0, learn=False)
    layer = ks.ShapeConstrainedFunction([ks.Concave(), ks.Bounded(-2)], DOMAIN, 2, kernel=kernel)
    return layer.to_module()


def run_onnx(module, x):
    example, dynamic_shapes = (x[:5],), ({0: torch.export.Dim("rows")},)
    program = torch.onnx.export(module, example, dynamic_shapes=dynamic_shapes, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])


RUNNERS = {
    "vmap": lambda module, x: torch.func.vmap(module)(x),
    "compile": lambda module, x: torch.compile(module, fullgraph=True, backend="eager")(x),
    "onnx": run_onnx,
}


@pytest.fixture(scope="module", params=[build_network, build_convex_surface, build_matern_channels])
def module(request):
    torch.manual_seed(0)
    return request.param().eval()


def evaluate_or_nan(module, row):
    """Each row alone in eager mode, where a refused query raises."""
    try:
        return module(row)
    except ks.OutsideDomainError:
        return torch.full_like(module(0 * row), torch.nan)


@pytest.mark.parametrize("runner", RUNNERS)
def test_traced_result_equals_eager_or_is_nan(module, runner):
    x = 1.2 * torch.randn(40, 1).expand(-1, 2) * torch.tensor([1.0, 1.0001])
    x[-1], x[-2] = torch.nan, -50.0
    expected = torch.stack([evaluate_or_nan(module, row) for row in x])
    assert expected[-1].isnan().all() and expected.isfinite().float().mean() > 0.5
    torch.compiler.reset()
    actual = RUNNERS[runner](module, x)
    torch.testing.assert_close(actual, expected, equal_nan=True, atol=1e-4, rtol=1e-5)


def test_export_model_copies_and_keeps_sharing():
    network, x = Network(), torch.randn(9, 2)
    exported, expected = ks.export_model(network), network(x).detach()
    assert exported.encoder[0] is exported.encoder[2]
    assert not any(isinstance(m, ks.ShapeConstrainedRegression) for m in exported.modules())
    for parameter in network.parameters():
        parameter.data += 0.1
    torch.testing.assert_close(exported(x), expected)
    assert not network(x).allclose(expected)


def test_inverse_and_jacobian_under_torch_func():
    layer = ks.ShapeConstrainedFunction([ks.Increasing(min_slope=0.1)], DOMAIN)
    layer.theta.data.normal_()
    module, x = layer.to_module(), 2 * torch.randn(20, dtype=torch.float64)
    torch.testing.assert_close(torch.func.vmap(module.inverse)(module(x)), x)
    for differentiate in (torch.func.grad, torch.func.jacfwd):
        slopes = torch.func.vmap(differentiate(module))(x)
        torch.testing.assert_close(slopes, module.derivative(x), atol=1e-6, rtol=0)


def test_nan_activation_gives_nan_in_its_entry_alone():
    layer = ks.ShapeConstrainedFunction([ks.Increasing(), ks.Bounded(0, 1)], DOMAIN, 2)
    values = layer(torch.tensor([[0.5, torch.nan], [torch.inf, -torch.inf]]))
    assert values.isnan().tolist() == [[False, True], [False, False]]
    assert values[1].tolist() == [1, 0]

"""Both solvers on random programs with every kind of block, against plain cvxpy."""

from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest
import torch

from torchksos.programs.conic import AffineMap, Block, ConicProgram, packing
from torchksos.solvers import CvxpyLayersSolver, TorchSolver
from torchksos.solvers.central_path import initialise_iterate, run_interior_point

SIZE = 6
KINDS = ["orthant", "lorentz", "semidefinite", "pinball", "huber", "squares", "equality"]
SOLVERS = {
    "torch": TorchSolver(),
    "moreau": CvxpyLayersSolver(),
    "diffcp": CvxpyLayersSolver("diffcp"),
}


def random_program(kind, device="cpu", shift=None):
    """Two problems; `shift` moves all their data along a fixed direction."""
    generator = torch.Generator().manual_seed(KINDS.index(kind))

    def draw(*shape):
        value, slope = torch.randn(2, *shape, generator=generator, dtype=torch.float64).to(device)
        return value if shift is None else value + shift * slope

    def rows(offset):
        columns = torch.tensor([[0, 1, 2, 3], [2, 3, 4, 5]], device=device)
        offset = torch.tensor(offset, device=device) + 0.1 * draw(2, 2, len(offset))
        return AffineMap(draw(1, 2, offset.shape[-1], 4), offset, columns)

    def positive(*shape):
        return 0.1 + draw(*shape).square()

    blocks, equalities = (
        [Block("orthant", AffineMap(draw(2, 1, 3, SIZE), 1 + positive(1, 1, 3)))],
        None,
    )
    if kind == "orthant":
        blocks.append(Block(kind, rows([0.5] * 5)))
    elif kind == "lorentz":
        blocks.append(Block(kind, rows([1.0, 0, 0] * 2), size=3))
    elif kind == "semidefinite":
        blocks.append(Block(kind, rows([1.0, 0, 0, 1, 0, 1] * 2), size=3))
    elif kind in ("pinball", "huber"):
        softness = positive(1, 2, 5) * (kind == "huber")
        blocks.append(
            Block("hinge", rows([0.0] * 5), (positive(2, 2, 5), positive(1, 1, 5), softness))
        )
    elif kind == "squares":
        blocks.append(Block(kind, rows([1.0] * 4), (draw(1, 2, 4, 4), positive(2, 1, 1))))
    else:
        equalities = AffineMap(draw(2, 1, 2, SIZE), 0.1 * draw(2, 1, 2))
    root = draw(2, SIZE, SIZE)
    quadratic = root @ root.mT / SIZE + torch.eye(SIZE, device=device)
    linear = 4 * draw(2, SIZE)
    return ConicProgram(
        quadratic, linear, linear.new_zeros(2), tuple(blocks), equalities, 1e-10, 0.0
    )


def plain_cvxpy(program, problem):
    def pick(tensor, group=0):
        return tensor[problem % len(tensor), group % tensor.shape[1]].numpy()

    z = cp.Variable(SIZE)
    cost = 0.5 * cp.quad_form(z, program.quadratic[problem].numpy())
    cost += program.linear[problem].numpy() @ z
    constraints = []
    for block in program.blocks:
        for group in range(block.rows.groups):
            read = z if block.rows.columns is None else z[block.rows.columns[group].numpy()]
            u = pick(block.rows.matrix, group) @ read + pick(block.rows.offset, group)
            parameters = [pick(parameter, group) for parameter in block.parameters]
            if block.kind == "orthant":
                constraints.append(u >= 0)
            elif block.kind == "lorentz":
                constraints += [cp.norm(u[i + 1 : i + 3]) <= u[i] for i in (0, 3)]
            elif block.kind == "semidefinite":
                unpack = packing(3, program.linear).numpy().T
                constraints += [
                    cp.reshape(unpack @ u[i : i + 6], (3, 3), order="C") >> 0 for i in (0, 6)
                ]
            elif block.kind == "hinge":
                above, below, softness = parameters
                e = cp.Variable(5)
                rest = u - cp.multiply(np.sqrt(softness), e)
                cost += above @ cp.pos(rest) + below @ cp.neg(rest) + 0.5 * cp.sum_squares(e)
            else:
                features, penalty = parameters
                operator = cp.Variable((4, 4), PSD=True)
                constraints.append(cp.diag(features @ operator @ features.T) == u)
                cost += penalty[0] * cp.trace(operator)
    if program.equalities:
        constraints.append(pick(program.equalities.matrix) @ z == -pick(program.equalities.offset))
    return cp.Problem(cp.Minimize(cost), constraints).solve(cp.CLARABEL), z.value


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", KINDS)
def test_answer_matches_plain_cvxpy(kind, solver, device):
    solution = SOLVERS[solver].solve(random_program(kind, device))
    assert solution.ok.all()
    assert solution.z.device.type == device
    for problem in range(2):
        value, z = plain_cvxpy(random_program(kind), problem)
        assert solution.objective[problem].item() == pytest.approx(value, abs=1e-6)
        np.testing.assert_allclose(solution.z[problem].cpu(), z, atol=2e-4)


@pytest.mark.parametrize("engine", ["moreau", "diffcp"])
@pytest.mark.parametrize("kind", KINDS)
def test_cvxpylayers_does_the_solving(kind, engine):
    program = random_program(kind)
    solution = SOLVERS[engine].solve(program)
    answer = SOLVERS[engine].call_interior_point(program)
    torch.testing.assert_close(answer.z, solution.z, atol=1e-3, rtol=0)
    for given, centred in zip(answer.states, solution.duals):
        torch.testing.assert_close(given[0], centred.clone(), atol=2e-2, rtol=0)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", KINDS)
def test_gradient_matches_central_differences(kind, solver, device):
    def loss(shift):
        solution = SOLVERS[solver].solve(random_program(kind, device, shift))
        outputs = [solution.z, *(output for block in solution.outputs for output in block)]
        return sum((output + 1).sin().sum() for output in outputs)

    shift = torch.zeros((), dtype=torch.float64, device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(loss(shift), shift)
    assert gradient.item() == pytest.approx((loss(1e-5) - loss(-1e-5)).item() / 2e-5, rel=3e-4)


@pytest.mark.parametrize("kind", ["orthant", "huber"])
def test_adjoint_matches_the_backward_of_cvxpylayers(kind):
    shift = torch.zeros((), dtype=torch.float64, requires_grad=True)
    theirs = SOLVERS["moreau"].call_interior_point(random_program(kind, shift=shift)).z
    ours = SOLVERS["torch"].solve(random_program(kind, shift=shift)).z
    expected, actual = (torch.autograd.grad(z.sin().sum(), shift)[0] for z in (theirs, ours))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_warm_start_keeps_the_answer_and_saves_steps(kind, device):
    solver = TorchSolver()
    program = random_program(kind, device, 1e-3)
    cold = solver.solve(program)
    warm = solver.solve(program, solver.solve(random_program(kind, device)))
    torch.testing.assert_close(warm.z, cold.z, atol=1e-7, rtol=0)
    assert warm.status.iterations < cold.status.iterations


@pytest.mark.parametrize("solver", ["torch", "moreau"])
@pytest.mark.parametrize("warm", [False, True])
def test_active_set_method_matches_the_interior_point_method(solver, warm):
    program = random_program("equality")
    warm_start = TorchSolver().solve(random_program("equality", shift=0.05)) if warm else None
    solution = SOLVERS[solver].solve(program, warm_start)
    assert solution.status.iterations == 0 and solution.ok.all()
    expected = run_interior_point(initialise_iterate(program), 99)
    torch.testing.assert_close(solution.z, expected.z.clone(), atol=1e-7, rtol=0)


@pytest.mark.parametrize("solver", SOLVERS)
def test_infeasible_problem_fails_alone(solver, device):
    program = random_program("orthant", device)
    matrix = program.linear.new_tensor([[1.0] * SIZE, [-1.0] * SIZE])[None, None]
    offset = program.linear.new_tensor([[[50.0, 50.0]], [[-1.0, -1.0]]])
    mixed = replace(program, blocks=(*program.blocks, Block("orthant", AffineMap(matrix, offset))))
    solution = SOLVERS[solver].solve(mixed)
    assert solution.ok.tolist() == [True, False]
    torch.testing.assert_close(solution.z[0], TorchSolver().solve(program).z[0], atol=1e-6, rtol=0)

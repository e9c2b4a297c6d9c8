"""The one loop that plans, assembles, solves, verifies and refines."""

from collections import OrderedDict
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from torchksos.errors import Error, SolverError
from torchksos.objectives.outputs import join_outputs, split_outputs
from torchksos.objectives.problem import Problem
from torchksos.planning.base import Attempt, Discretisation, Method, Proposals, Settings
from torchksos.planning.diagnosis import find_infeasible, validate_equality_rank
from torchksos.programs.assembly import Assembly
from torchksos.programs.conic import ConicProgram
from torchksos.solvers import Solution, Solver, Status
from torchksos.solvers.newton import Point

#: The most programs that one discretisation may take.
MAX_ROUNDS = 100
MAX_WARM_STARTS = 8

#: Per group of outputs, the fields of each problem's `Settings`; or of one that all share.
type PlanSettings = tuple[tuple[tuple[object, ...], ...], ...]
#: The last interior-point solutions, by the shape of their programs.
type WarmStarts = OrderedDict[object, Solution]


@dataclass(frozen=True)
class Result:
    """The answers of a call's problems, and the error of each that has none.

    Attributes:
        z: `(B, n)`, the variables in the user's units; zero where a problem failed.
        scale: `(B, Q)` or `(B, 1)`, the size of the data.
        last: The last discretisation with its answer, which is of all problems under `KSoS`.
    """

    problem: Problem
    z: Tensor
    scale: Tensor
    failures: dict[int, Error]
    status: Status
    settings: PlanSettings
    last: tuple[Discretisation, Attempt]

    @property
    def ok(self) -> Tensor:
        ok = torch.ones(self.problem.count, dtype=torch.bool, device=self.problem.device)
        ok[list(self.failures)] = False
        return ok

    def compute_objective(self) -> Tensor:
        value, penalty = (
            self.problem.compute_objective(self.z),
            self.last[0].compute_penalty(self.last[1]),
        )
        return (value if penalty is None else value + penalty).where(self.ok, 0)


@dataclass(frozen=True)
class Driver:
    """Solves problems with one method and one solver.

    Attributes:
        mask: Whether a failure is recorded in the result, and not raised.
    """

    method: Method
    solver: Solver
    mask: bool = False
    warm_starts: WarmStarts | None = field(default=None, compare=False)

    def solve(self, problem: Problem, settings: PlanSettings | None = None) -> Result:
        """Solve. Given settings change only where the guarantee needs it."""
        groups = split_outputs(problem) if self.method.separates_outputs else None
        problems = [problem] if groups is None else [own for _, own in groups]
        if settings is not None and len(settings) != len(problems):
            raise ValueError("This plan was made for other constraints: pass plan=None.")
        results = list(map(self._refine, problems, settings or [None] * len(problems)))
        if groups is None:
            return results[0]
        outputs = [own for own, _ in groups]
        z, scale = join_outputs(problem, outputs, [(r.z, r.scale) for r in results])
        pairs = zip(outputs, results)
        failures = {i // len(own): e for own, result in pairs for i, e in result.failures.items()}
        settings = tuple(result.settings[0] for result in results)
        result = replace(results[-1], problem=problem, z=z, scale=scale, failures=failures)
        z = z.where(result.ok.unsqueeze(-1), 0) if failures else z
        return replace(result, z=z, settings=settings)

    @torch.no_grad()
    def compute_lower_bound(self, problem: Problem, settings: PlanSettings | None) -> Tensor:
        """`(B,)`: the optimum with the inequalities at the plan's points only; NaN if not found."""
        relaxed = settings and tuple(tuple(map(_relax_settings, group)) for group in settings)
        result = Driver(self.method, self.solver, mask=True).solve(problem, relaxed)
        return result.compute_objective().where(result.ok, torch.nan)

    def _refine(self, problem: Problem, given: tuple[tuple[object, ...], ...] | None) -> Result:
        """Solve each problem until its settings need no change. Equal settings form a batch."""
        chosen = [Settings(*own) for own in given or [()]]  # type: ignore[arg-type]
        chosen = chosen if len(chosen) == problem.count else chosen[:1] * problem.count
        pending: list[tuple[np.ndarray, Discretisation | None]] = [
            (index, None) for index in _group_by_settings(chosen, np.arange(problem.count))
        ]
        z = scale = problem.cost.ridge
        failures: dict[int, Error] = {}
        fallbacks: dict[int, Settings | None] = {}
        round_count = 0
        while pending:
            index, previous = pending.pop()
            own = problem.select(index)
            first = self.method.discretise(own, chosen[index[0]], previous)
            discretisation, attempt, rounds = self._solve_rows(first)
            frozen = given is not None or all(fallbacks.get(i, ()) is None for i in index.tolist())
            proposals = self._propose_settings(discretisation, attempt, frozen)
            proposals = _apply_fallbacks(proposals, discretisation, attempt, index, fallbacks)
            changed = proposals or discretisation.settings != chosen[index[0]]
            for position in range(len(index)) if changed else ():
                proposal = proposals.get(position, discretisation.settings)
                if isinstance(proposal, Settings):
                    chosen[index[position]] = proposal
                elif self.mask:
                    failures[int(index[position])] = proposal
                else:
                    raise proposal
            retried = index[[p for p, own in proposals.items() if isinstance(own, Settings)]]
            for group in _group_by_settings(chosen, np.sort(retried)):
                pending.append((group, discretisation if len(group) == len(index) else None))
            round_count += rounds
            if len(retried) < len(index):
                attempt = self._attach_gradient(discretisation, attempt)
                z = _store_values(
                    z, problem.count, index, _trim_variables(attempt.z, problem.space.size)
                )
                scale = _store_values(scale, problem.count, index, attempt.scaling.variable)
        validate_equality_rank(attempt)
        status = replace(attempt.solution.status, rounds=round_count)
        settings = tuple(map(tuple, chosen[:1] if len(set(chosen)) == 1 else chosen))
        result = Result(problem, z, scale, failures, status, (settings,), (discretisation, attempt))
        return replace(result, z=z.where(result.ok.unsqueeze(-1), 0)) if failures else result

    def _solve_rows(self, discretisation: Discretisation) -> tuple[Discretisation, Attempt, int]:
        """Solve, and extend the rows, until the answer is verified."""
        attempt = None
        for round_count in range(1, MAX_ROUNDS + 1):
            tracked = torch.is_grad_enabled() and not discretisation.is_incremental
            with torch.set_grad_enabled(tracked):
                assembly = _assemble_rows(discretisation, attempt, reuse_objective=True)
                program, scaling = assembly.build_program()
            solution = self._solve_program(program, attempt)
            attempt = Attempt(assembly, program, scaling, solution)
            with torch.no_grad():
                extended = discretisation.extend(attempt)
            if extended is None:
                return discretisation, attempt, round_count
            discretisation = extended
        raise SolverError(
            f"Refinement did not converge in max_rounds={MAX_ROUNDS}. Widen the bandwidth or raise "
            "the ridge."
        )

    def _solve_program(self, program: ConicProgram, last: Attempt | None) -> Solution:
        """A later round starts from the last one, and the first from an earlier call's answer."""
        if last is not None or self.warm_starts is None:
            warm_start = last.solution if last and program.is_quadratic else None
            return self.solver.solve_detached(program, warm_start)
        key = tuple(tensor.shape for tensor in program.tensors())
        solution = self.solver.solve_detached(program, self.warm_starts.pop(key, None))
        _store_warm_start(self.warm_starts, key, solution)
        return solution

    def _propose_settings(
        self, discretisation: Discretisation, attempt: Attempt, frozen: bool
    ) -> Proposals:
        problem, settings = discretisation.problem, discretisation.settings

        def estimate_gap() -> np.ndarray:
            driver = Driver(self.method, self.solver, mask=True)
            relaxed = driver._refine(problem, (_relax_settings(settings),))
            bound = relaxed.compute_objective().where(relaxed.ok, torch.nan)
            value = problem.compute_objective(_trim_variables(attempt.z, problem.space.size))
            size = value.abs() + 1e-7 * attempt.scaling.objective[:, 0]
            return ((value - bound) / size).numpy(force=True)

        with torch.no_grad():
            proposals = discretisation.refine(attempt, estimate_gap, frozen)
            if (failed := ~attempt.solution.solved).any():
                if not settings.failure_count and not settings.relaxed:
                    relaxation = self.method.discretise(
                        problem, _relax_settings(settings), discretisation
                    )
                    proposals |= find_infeasible(relaxation, failed, self.solver)
                for index in set(np.flatnonzero(failed).tolist()) - set(proposals):
                    proposals[index] = discretisation.recover(index, self.solver)
        return dict(sorted(proposals.items()))

    def _attach_gradient(self, discretisation: Discretisation, attempt: Attempt) -> Attempt:
        assembly, program = attempt.assembly, attempt.program
        if torch.is_grad_enabled() and discretisation.is_incremental:
            assembly = _assemble_rows(discretisation, attempt, reuse_objective=False)
            program = assembly.build_program()[0]
        return Attempt(
            assembly, program, attempt.scaling, attempt.solution.attach_gradient(program)
        )


def _apply_fallbacks(
    proposals: Proposals,
    discretisation: Discretisation,
    attempt: Attempt,
    index: np.ndarray,
    fallbacks: dict[int, Settings | None],
) -> Proposals:
    """Finer cells only lower the price, so a problem that fails on them returns to its last ones.

    Args:
        fallbacks: By problem, those settings; None once they are final.
    """
    settings, result = discretisation.settings, dict(proposals)
    for position, proposal in proposals.items():
        key = int(index[position])
        if not attempt.solution.solved[position]:
            if fallback := fallbacks.get(key):
                result[position], fallbacks[key] = fallback, None
        elif isinstance(proposal, Settings) and proposal.level > settings.level:
            fallbacks[key] = fallbacks.get(key, settings) and settings
    return result


def _relax_settings(settings: tuple[object, ...]) -> Settings:
    return Settings(Settings(*settings).level, relaxed=True)  # type: ignore[arg-type]


def _assemble_rows(
    discretisation: Discretisation, last: Attempt | None, reuse_objective: bool
) -> Assembly:
    penalty = discretisation.settings.coefficient_penalty
    objective = last.assembly.objective if last and reuse_objective else None
    assembly = Assembly(
        discretisation.problem, False, penalty, last.scaling if last else None, objective
    )
    # Rows without a multiplier have no gradient.
    slack = last is not None and not reuse_objective and not last.is_binding
    with torch.set_grad_enabled(torch.is_grad_enabled() and not slack):
        discretisation.write_rows(assembly)
    assembly.add_equalities()
    return assembly


def _group_by_settings(settings: list[Settings], index: np.ndarray) -> list[np.ndarray]:
    groups: dict[Settings, list[int]] = {}
    for position in index.tolist():
        groups.setdefault(settings[position], []).append(position)
    return [np.array(group) for group in groups.values()]


def _trim_variables(z: Tensor, size: int) -> Tensor:
    return z if z.shape[1] == size else z[:, :size]


def _store_values(total: Tensor, count: int, index: np.ndarray, values: Tensor) -> Tensor:
    """`total` `(count, c)` with `values` at `index`. Until then it may be any vector."""
    if len(index) == count:
        return values
    total = total if total.ndim == 2 else values.new_zeros(count, values.shape[1])
    return total.index_copy(0, torch.from_numpy(index).to(values.device), values)


def _store_warm_start(warm_starts: WarmStarts, key: object, solution: Solution) -> None:
    if solution.solved.all() and isinstance(solution.workspace, Point):
        # The adjoint would keep the program's graph alive.
        warm_starts[key] = replace(solution, adjoint=NotImplemented)
        while len(warm_starts) > MAX_WARM_STARTS:
            warm_starts.popitem(last=False)

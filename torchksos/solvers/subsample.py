"""A first iterate for a loss over many samples, from a rough solve of a few of them.

From afar, each step moves the fit across only a few of the loss's kinks.
"""

from dataclasses import replace

from torchksos.programs.conic import AffineMap, Block, ConicProgram
from torchksos.solvers.central_path import initialise_iterate, run_interior_point
from torchksos.solvers.newton import Newton, Point

MIN_SAMPLE_COUNT = 1000
MAX_ITERATIONS = 40
#: The subsample's barrier smooths each kink over about this share of the typical residual.
SMOOTHING_SHARE = 0.1


def compute_subsample_start(program: ConicProgram) -> Newton | None:
    """None unless the program has a hinge of many rows."""
    index = next((i for i, block in enumerate(program.blocks) if block.kind == "hinge"), None)
    if index is None or (count := program.blocks[index].rows.matrix.shape[-2]) < MIN_SAMPLE_COUNT:
        return None
    hinge, stride = program.blocks[index], round(count ** (1 / 3) / 2)
    matrix, offset = hinge.rows.matrix[..., ::stride, :], hinge.rows.offset[..., ::stride]
    above, below, softness = (parameter[..., ::stride] for parameter in hinge.parameters)
    rows = AffineMap(matrix, offset.contiguous(), hinge.rows.columns)
    blocks = list(program.blocks)
    blocks[index] = Block("hinge", rows, (above * stride, below * stride, softness / stride))
    smoothing = SMOOTHING_SHARE / rows.count_rows()
    reduced = replace(program, blocks=tuple(blocks), relative_barrier=smoothing)
    rough = run_interior_point(initialise_iterate(reduced), MAX_ITERATIONS)
    if not rough.solved.all() or not isinstance(rough.workspace, Point):
        return None
    barrier = 5 * smoothing / stride * rough.objective.abs() + program.barrier
    # The hinge gets no state, so all its rows start on the central path.
    states = tuple(() if i == index else state for i, state in enumerate(rough.workspace.states))
    return initialise_iterate(program, Point(rough.z, states), barrier)

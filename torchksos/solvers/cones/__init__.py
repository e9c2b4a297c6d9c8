"""What the interior-point method and the cvxpy model need to know of each kind of block."""

from torchksos.programs.conic import Kind
from torchksos.solvers.cones.base import Cone
from torchksos.solvers.cones.hinge import Hinge
from torchksos.solvers.cones.lorentz import Lorentz
from torchksos.solvers.cones.orthant import Orthant
from torchksos.solvers.cones.semidefinite import Semidefinite, Squares

CONES: dict[Kind, type[Cone]] = {
    "orthant": Orthant,
    "lorentz": Lorentz,
    "semidefinite": Semidefinite,
    "hinge": Hinge,
    "squares": Squares,
}

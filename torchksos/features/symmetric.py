"""Orthonormal features of even and odd kernels."""

import copy

import torch
from torch import Tensor

from torchksos.errors import UnsupportedError
from torchksos.features.basis import Basis, Nystrom, Pivoted, build_basis
from torchksos.features.centres import Sites
from torchksos.features.fields import FieldBasis, field_gram
from torchksos.features.orthonormal import compute_max_diagonal, compute_orthonormal_transform
from torchksos.kernels.radial import Matern
from torchksos.kernels.symmetric import Mirrored


@build_basis.register
def _(mirrored: Mirrored, sites: Sites, plan: Tensor | None) -> Basis:
    """The plain kernel's basis with each centre's images added, and tied to its coefficient.

    Its functions are still the plain kernel's, with the same norm, so every bound carries over.
    """
    kernel = mirrored.kernel
    if isinstance(kernel, Matern):
        # The images are added to scattered centres, which only the radial form has.
        kernel = copy.copy(kernel)
        kernel.radial = True
    basis = build_basis(kernel, sites, plan)
    refusal = UnsupportedError(
        f"{basis.name} changes under this reflection, so Even and Odd cannot serve it. For a "
        "vector field, mirror all inputs."
    )
    if not isinstance(basis, Nystrom | FieldBasis):
        raise refusal
    if isinstance(basis, Pivoted):
        # Its leading features would not keep the images, so it must not be truncated.
        plan, basis = basis.plan, Nystrom(basis.kernel, basis.centres)
        basis.plan = plan
    centres, rank = basis.centres, basis.centres.shape[1]
    weights = centres.new_ones(1)
    for reflection in mirrored.reflections:
        centres = torch.cat([centres, reflection(centres)], 1)
        weights = torch.cat([weights, reflection.sign * weights]) / 2
    basis.centres = centres
    if isinstance(basis, FieldBasis):
        basis.runs *= len(weights)
        gram = field_gram(basis.field, centres, basis.runs)
    else:
        gram = basis.sections(centres, (0,) * centres.shape[-1], 0)
    blocks, largest = (
        gram.unflatten(2, (-1, rank)).unflatten(1, (-1, rank)),
        compute_max_diagonal(gram),
    )
    images = blocks.detach().diagonal(dim1=1, dim2=3)
    if (images - images[..., :1]).abs().max() > 1e-5 * largest.max():
        raise refusal
    tied = torch.einsum("birjs,i,j->brs", blocks, weights, weights)
    transform = compute_orthonormal_transform(tied, largest, basis.name)
    basis.transform = (weights[:, None, None] * transform.unsqueeze(1)).flatten(1, 2)
    return basis

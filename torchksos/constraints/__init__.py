"""Shapes, all of which reduce to one affine form."""

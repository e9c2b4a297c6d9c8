"""Kernels in torch, with their derivatives and proved bounds on them."""

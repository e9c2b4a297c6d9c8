"""Conic programs as batched tensors, and their assembly from a plan."""

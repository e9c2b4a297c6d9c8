"""Turning each inequality on a region into finitely many rows, and refining that choice."""

"""Stored formats: plain versioned records, and the migration of earlier files."""

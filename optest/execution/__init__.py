"""Runs operators and references, and holds the results of checks."""

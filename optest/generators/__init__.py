"""Derives edge-case inputs from a declaration: values, shapes, layouts and attributes."""

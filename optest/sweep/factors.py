"""Detects a factorisation from its results, and computes its sign invariants."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from optest.arrays.blocks import get_max_abs
from optest.arrays.dtypes import Array, upcast
from optest.case.tensor import is_square

RTOL = 1e-3  # of the largest entry, within which the factors reconstruct their matrix


def detect_layout(matrix: Array, results: Sequence[Array]) -> str:
    """Return "rows" or "columns", for the vectors of the last factor; "" for no factorisation."""
    matrix, results = upcast(matrix), [upcast(each) for each in results]
    factors, values = _split_factors(results)
    if matrix.ndim < 2 or not matrix.size or len(factors) > 2 or len(values) > 1:
        return ""
    if factors[0].shape[:-1] != matrix.shape[:-1]:
        return ""
    if len(factors) == 1:
        return "columns" if values and _are_eigenvectors(matrix, factors[0], values[0]) else ""
    return next(
        (each for each in ("rows", "columns") if _reconstructs_matrix(matrix, results, each)), ""
    )


def compute_sign_invariants(results: Sequence[Any], layout: str) -> list[Any]:
    """Return the values, the factors' squared magnitudes, and the row sums of their product.

    A full basis has more vectors than there are values and is not unique, so it is excluded.
    """
    factors, values = _split_factors(results)
    determined = [y for y in factors if not values or min(y.shape[-2:]) <= values[0].shape[-1]]
    return [*values, *(abs(y) ** 2 for y in determined), _compute_row_sums(results, layout)]


def _split_factors(results: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    rank = max(y.ndim for y in results)
    return [y for y in results if y.ndim == rank], [y for y in results if y.ndim != rank]


def _compute_row_sums(results: Sequence[Any], layout: str) -> Any:
    """Use only the methods that the tensors of every framework have."""
    factors, values = _split_factors(results)
    left, right = factors[0], factors[-1]
    count = (values[0] if values else left).shape[-1]
    sums = right[..., :count, :].sum(-1) if layout == "rows" else right[..., :count].conj().sum(-2)
    scaled_sums = sums * values[0] if values else sums
    return (left[..., :count] * scaled_sums.reshape([*scaled_sums.shape[:-1], 1, count])).sum(-1)


def _reconstructs_matrix(matrix: Array, results: Sequence[Array], layout: str) -> bool:
    try:
        return _is_close(_compute_row_sums(results, layout), matrix.sum(-1), get_max_abs(matrix))
    except (ValueError, IndexError):  # the shapes do not fit
        return False


def _are_eigenvectors(matrix: Array, vectors: Array, values: Array) -> bool:
    """Test against `matrix`, and against the Hermitian matrix of each of its triangles."""
    if not is_square(matrix.shape) or (vectors.shape, values.shape) != (
        matrix.shape,
        matrix.shape[:-1],
    ):
        return False
    symmetrized = [
        triangle(matrix) + triangle(matrix, k).conj().mT
        for triangle, k in ((np.tril, -1), (np.triu, 1))
    ]
    diagonal = np.eye(matrix.shape[-1], dtype=bool)
    symmetrized = [np.where(diagonal, each.real, each) for each in symmetrized]
    scaled = vectors * values[..., None, :]
    return any(
        _is_close(each @ vectors, scaled, get_max_abs(matrix)) for each in (matrix, *symmetrized)
    )


def _is_close(first: Array, second: Array, scale: float) -> bool:
    return first.shape == second.shape and np.allclose(first, second, 0, RTOL * scale)

"""Traces a failed directional-derivative test to one Jacobian entry, in O(log n) runs."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from optest.arrays.blocks import estimate_typical_abs
from optest.arrays.dtypes import Array
from optest.differentiation.directional import DirectionalTest, Linearization, multiply_nonzero
from optest.differentiation.discrepancy import (
    SUBGRADIENT_ERRORS,
    Discrepancy,
    Measurement,
)
from optest.differentiation.findings import JacobianEntry


def bisect_residual(items: Array, total: float, compute_residual: Callable[[Array], float]) -> int:
    """Find which of `items` adds most to the residual `total`, by following the worse half.

    Residuals are additive, so only one half is measured, and the other is found by subtraction.
    """
    while len(items) > 1:
        left_items, right_items = np.array_split(items, 2)
        left = compute_residual(left_items)
        right = total - left if np.isfinite(total) else total
        is_right = np.isfinite(left) and not abs(right) <= abs(left)
        items, total = (right_items, right) if is_right else (left_items, left)
    return int(items[0])


def find_worst_output(base: Linearization, test: DirectionalTest) -> int:
    """Return the output that adds most to the residual of `test`. This runs only the backward."""

    def compute_residual(outputs: Array) -> float:
        grad_outputs = np.zeros_like(test.grad_outputs)
        grad_outputs[outputs] = test.grad_outputs[outputs]
        analytic = multiply_nonzero(test.perturbation.step, base.pullback(grad_outputs)).sum()
        return float(analytic - (grad_outputs[outputs] * test.estimate.value[outputs]).sum())

    return bisect_residual(np.flatnonzero(test.grad_outputs), test.residual, compute_residual)


class JacobianRow:
    """The backward's derivatives of one `output`, along the perturbation of `test`."""

    def __init__(
        self, base: Linearization, test: DirectionalTest, output: int, rtol: float | None
    ) -> None:
        self.base, self.perturbation, self.output, self.rtol = base, test.perturbation, output, rtol
        magnitude = abs(test.grad_outputs[output]) or estimate_typical_abs(test.grad_outputs)
        self.grad_outputs = np.zeros_like(base.y)
        self.grad_outputs[output] = self.grad_output = 2.0 ** round(math.log2(magnitude or 1.0))
        self.gradient = base.pullback(self.grad_outputs)
        self.terms = multiply_nonzero(self.perturbation.step, self.gradient) / self.grad_output

    def find_incorrect_entry(self) -> JacobianEntry | None:
        """Test the entry with the largest residual. Tied inputs are perturbed together."""
        indices = np.flatnonzero(self.perturbation.step)
        labels = np.arange(len(indices))
        if self.perturbation.preserves_ties:
            labels = np.unique(np.abs(self.base.x[indices]), return_inverse=True)[1]
        group = indices[labels == self._find_worst_label(indices, labels)]
        if not (joint := self._confirm(group)):
            return None
        index = int(group[self._find_worst_label(group, np.arange(len(group)))])
        single = self._confirm(np.array([index])) if len(group) > 1 else joint
        # Where several non-differentiable points coincide, one-sided derivatives are no bounds.
        if single and abs(single.gap - joint.gap) <= joint.gap / 100:
            return self._build_entry(index, single, 1)
        return None if joint.gap else self._build_entry(index, joint, len(group))

    def _confirm(self, indices: Array) -> Measurement | None:
        return Discrepancy(
            self.base, self.perturbation, self.grad_outputs, self.gradient, self.rtol, indices
        ).confirm()

    def _find_worst_label(self, indices: Array, labels: Array) -> int:
        """Return the label of the inputs whose terms differ most from finite differences."""

        def compute_residual(selected_labels: Array) -> float:
            selected = indices[np.isin(labels, selected_labels, kind="table")]
            perturbation, output = self.perturbation.restrict(selected), self.output
            estimate = self.base.estimate_derivatives(perturbation, slice(output, output + 1), True)
            return float(self.terms[selected].sum() - estimate.value[0]) if estimate else math.nan

        if len(indices) == 1:
            return 0
        # Most rows are sparse, and most faults are where the row is not zero.
        is_non_zero = np.bincount(labels, self.terms[indices] != 0) > 0
        subsets = [np.flatnonzero(mask) for mask in (is_non_zero, ~is_non_zero) if mask.any()]
        totals = [compute_residual(subset) for subset in subsets]
        worst = int(np.argmax(np.abs(totals)))
        return bisect_residual(subsets[worst], totals[worst], compute_residual)

    def _build_entry(self, index: int, measurement: Measurement, tie_count: int) -> JacobianEntry:
        unit = self.grad_output * self.perturbation.step[index] / self.perturbation.size
        analytic, numeric, error, gap = (float(value / unit) for value in measurement)
        gap = abs(gap) * 4 / SUBGRADIENT_ERRORS
        return JacobianEntry(self.output, index, analytic, numeric, abs(error), gap, tie_count)

"""Copies and comparisons on a JAX device. NumPy reads the CPU's arrays without a copy instead."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optest.arrays.device import Device, Formula
from optest.arrays.dtypes import Array, DType
from optest.arrays.values import TensorValues

IN_TREE_PLATFORMS = ("cpu", "gpu", "tpu")


class JaxDevice(Device):
    """Every primitive enables x64, as JAX would otherwise truncate 64-bit arrays."""

    chunk_size = 1 << 62  # XLA fuses a formula, which then has no temporaries

    def __init__(self, device: Any) -> None:
        self.device, self.is_plugin = device, device.platform not in IN_TREE_PLATFORMS

    def upload(self, array: Array) -> Any:
        with jax.enable_x64(True):
            return jax.device_put(array, self.device)

    def download(self, tensor: Any) -> Array:
        return np.asarray(tensor, order="C")

    def cast(self, tensor: Any, dtype: DType) -> Any:
        with jax.enable_x64(True):
            return tensor if tensor.dtype == dtype else tensor.astype(dtype)

    def copy(self, tensor: Any, dtype: DType) -> Any:
        """Return a buffer that a donation of either array does not share."""
        if tensor.dtype != dtype:
            return self.cast(tensor, dtype)
        with jax.enable_x64(True):
            return jax.device_put(tensor, self.device, may_alias=False)

    def gather(self, tensor: Any, indices: Array) -> Array:
        with jax.enable_x64(True):
            return np.asarray(_gather(tensor, indices))

    def is_bitwise_equal(self, first: Any, second: Any) -> bool:
        with jax.enable_x64(True):
            return bool(_is_bitwise_equal(first, second))

    def evaluate(
        self, formula: Formula, tensors: list[Any], dtype: DType, span: slice, *args: float
    ) -> list[float]:
        with jax.enable_x64(True):
            return [float(scalar) for scalar in _evaluate(formula, dtype, tensors, args)]

    def apply(
        self,
        formula: Callable[..., Any],
        tensors: list[Any],
        dtype: DType,
        span: slice = slice(None),
    ) -> Any:
        with jax.enable_x64(True):
            return formula(jnp, *(tensor.reshape(-1).astype(dtype) for tensor in tensors))

    def concatenate(self, vectors: list[Any]) -> Any:
        with jax.enable_x64(True):
            return jnp.concatenate(vectors)

    def wrap(self, tensor: Any) -> TensorValues:
        return TensorValues.from_device(self, tensor, tensor.dtype)


@cache
def get_device(device: Any) -> JaxDevice:
    return JaxDevice(device)


@jax.jit
def _gather(tensor: Any, indices: Any) -> Any:
    return tensor.reshape(-1)[indices]


@jax.jit
def _is_bitwise_equal(first: Any, second: Any) -> Any:
    if first.dtype.kind == "c":
        first, second = (jnp.stack([each.real, each.imag]) for each in (first, second))
    if jnp.issubdtype(first.dtype, jnp.floating):
        first, second = (each.view(f"u{each.dtype.itemsize}") for each in (first, second))
    return (first == second).all()


@partial(jax.jit, static_argnums=(0, 1))
def _evaluate(formula: Formula, dtype: DType, tensors: list[Any], args: tuple[float, ...]) -> Any:
    return formula(jnp, *(tensor.astype(dtype) for tensor in tensors), *args)

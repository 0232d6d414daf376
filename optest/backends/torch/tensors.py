"""Conversions between NumPy arrays and torch tensors."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import torch

from optest.arrays.dtypes import Array, DType, as_dtype, get_dtype_name
from optest.case.tensor import Sparsity, Tensor
from optest.errors import DeclarationError

FORMATS = {torch.sparse_coo: "coo", torch.sparse_csr: "csr", torch.sparse_csc: "csc"}
LAYOUTS = {name: layout for layout, name in FORMATS.items()}
BIT_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by item size


@cache
def get_torch_dtype(dtype: DType) -> torch.dtype:
    torch_dtype: torch.dtype = getattr(torch, get_dtype_name(dtype))
    return torch_dtype


@cache
def get_numpy_dtype(dtype: torch.dtype) -> DType:
    if dtype == torch.complex32:
        raise DeclarationError("complex32 is not supported, as NumPy has no such dtype")
    return as_dtype(str(dtype).removeprefix("torch."))


def _is_native(dtype: DType) -> bool:
    """Return False for the dtypes of ml_dtypes, which are converted through their bits."""
    return issubclass(dtype.type, (np.number, np.bool_))


def view_bits(tensor: torch.Tensor) -> torch.Tensor:
    """Reinterpret `tensor` as integers, for which every device has every kernel."""
    if tensor.dtype == torch.complex128:
        tensor = torch.view_as_real(tensor)
    return tensor.view(BIT_DTYPES[tensor.element_size()])


def copy_array(array: Array, device: torch.device) -> torch.Tensor:
    return share_array(np.array(array, order="C")).to(device)


def share_array(array: Array) -> torch.Tensor:
    """Return a tensor on the CPU that uses the memory of `array`."""
    if _is_native(array.dtype):
        return torch.from_numpy(array)
    bits = array.view(get_numpy_dtype(BIT_DTYPES[array.itemsize]))
    return torch.from_numpy(bits).view(get_torch_dtype(array.dtype))


def to_numpy(tensor: torch.Tensor) -> Array:
    if _is_native(dtype := get_numpy_dtype(tensor.dtype)):
        return tensor.numpy(force=True)
    return view_bits(tensor.detach().cpu()).numpy().view(dtype)


def detach_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` without autograd history and without a pending conjugation or negation."""
    return tensor.detach().resolve_conj().resolve_neg()


def read_sparse_input(name: str, slot: str, value: torch.Tensor) -> Tensor:
    if value.layout not in FORMATS or value.dense_dim() or (value.ndim > 2 and not value.is_sparse):
        raise DeclarationError(f"{name!r} is sparse, but not a plain COO, CSR or CSC tensor")
    by_column = value.layout == torch.sparse_csc
    by_row: Any = value.t() if by_column else value
    stored = by_row.to_sparse_coo().coalesce()
    indices = to_numpy(stored.indices().flip(0) if by_column else stored.indices())
    sparsity = Sparsity(FORMATS[value.layout], tuple(value.shape), indices)
    return Tensor(name, slot, to_numpy(stored.values()), sparsity=sparsity)


def make_sparse_tensor(tensor: Tensor, sparsity: Sparsity, device: torch.device) -> torch.Tensor:
    values = copy_array(tensor.data, device)
    options: Any = {"size": sparsity.shape, "check_invariants": False}
    if sparsity.format == "coo":
        indices = copy_array(sparsity.indices, device)
        return torch.sparse_coo_tensor(indices, values, is_coalesced=True, **options)
    offsets, minor = (copy_array(each, device) for each in sparsity.get_compressed_indices())
    layout = LAYOUTS[sparsity.format]
    return torch.sparse_compressed_tensor(offsets, minor, values, layout=layout, **options)

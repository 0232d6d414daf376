"""Copies between NumPy and Paddle's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from operator import sub
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
from paddle.base import core
from paddle.base.framework import EagerParamBase

from optest.arrays.dtypes import Array, DType, as_dtype, get_dtype_name
from optest.backends.paddle import places
from optest.backends.protocol import Result
from optest.backends.views import make_view
from optest.case.tensor import Lod, Sparsity, Tensor
from optest.errors import CheckFailure, NoKernel, Unavailable

VarType = core.VarDesc.VarType
DENSE = VarType.DENSE_TENSOR if hasattr(VarType, "DENSE_TENSOR") else VarType.LOD_TENSOR
DenseTensor = getattr(core, "DenseTensor", None) or core.LoDTensor
CPU = core.CPUPlace()
LARGE = 1 << 14  # elements; a copy of fewer is quicker than a view
UINT16 = np.dtype("uint16")  # Paddle's spelling of bfloat16 in NumPy
_SPELLINGS = {"float16": "FP16", "float32": "FP32", "float64": "FP64", "bfloat16": "BF16"}
_NAMES = {spelling: name for name, spelling in _SPELLINGS.items()}


@cache
def get_var_type(dtype: DType) -> Any:
    spelling = _SPELLINGS.get(get_dtype_name(dtype), get_dtype_name(dtype).upper())
    if not hasattr(VarType, spelling):
        raise NoKernel(f"Paddle has no dtype {dtype}")
    return getattr(VarType, spelling)


def get_numpy_dtype(dtype: Any) -> DType:
    """Convert either IR's dtype."""
    return _get_numpy_dtype(isinstance(dtype, VarType), int(dtype))


@cache
def _get_numpy_dtype(legacy: bool, number: int) -> DType:
    name = (VarType if legacy else core.DataType)(number).name
    return as_dtype(_NAMES.get(name, name.lower()))


@cache
def _get_storage_dtype(dtype: DType) -> DType:
    get_var_type(dtype)
    return UINT16 if get_dtype_name(dtype) == "bfloat16" else dtype


def to_paddle(array: Array) -> Array:
    array = np.asarray(array, order="C")
    dtype = _get_storage_dtype(array.dtype)
    return array if dtype is array.dtype else array.view(dtype)


def from_paddle(array: Array) -> Array:
    return array.view(as_dtype("bfloat16")) if array.dtype == UINT16 else array


def fill(dense: Any, tensor: Tensor, place: Any, shares: bool = False) -> Any:
    """Copy a tensor's values in. If it `shares`, it uses their very memory, on the CPU."""
    dense.set(to_paddle(tensor.data), place, shares)
    if tensor.lod:
        dense.set_lod([[0, *accumulate(level)] for level in tensor.lod])
    return dense


def read(dense: Any) -> Result | None:
    """Copy a dense tensor to the host. None for one that was never written."""
    if dense._is_initialized():
        _require_a_real_shape(dense.shape())
        data = from_paddle(dense.__array__())  # a copy; np.array would make a second
    elif 0 in dense.shape() and dense.shape() != [0]:
        _require_a_real_shape(dense.shape())
        data = np.empty(dense.shape(), get_numpy_dtype(dense._dtype()))
    else:
        return None
    return Result(data, _get_lod(dense))


def _require_a_real_shape(shape: Sequence[int]) -> None:
    if shape and min(shape) < 0:
        raise CheckFailure(f"a result has the impossible shape {list(shape)}")


def peek(dense: Any) -> Result | None:
    """Read a tensor, with no copy if it is large and on the CPU. Look before the next run."""
    is_large = dense._is_initialized() and dense._numel() > LARGE
    if not (is_large and dense._place().is_cpu_place()):
        return read(dense)
    dtype = get_numpy_dtype(dense._dtype())
    form = {"shape": tuple(dense.shape()), "typestr": f"V{dtype.itemsize}", "version": 3}
    memory = SimpleNamespace(
        owner=dense, __array_interface__={"data": (dense._ptr(), True), **form}
    )
    return Result(np.asarray(memory).view(dtype))


def _get_lod(dense: Any) -> Lod:
    levels = dense.lod()
    return tuple(tuple(map(sub, level[1:], level)) for level in levels) if levels else ()


def read_rows(selected: Any) -> Result | None:
    """Read SelectedRows as a dense array."""
    values = read(selected.get_tensor())
    if values is None:
        return None
    dense = np.zeros((selected.height(), *values.data.shape[1:]), values.data.dtype)
    np.add.at(dense, selected.rows(), values.data)
    return Result(dense)


@cache
def get_placeholder(dtype: DType) -> Any:
    """Return a CPU tensor whose values do not matter."""
    return core.eager.Tensor(to_paddle(np.zeros(1, dtype)), CPU)


def to_eager(tensor: Tensor, place: Any, shares: bool = False) -> Any:
    # Refilling a copy takes a third of the constructor's time.
    values = get_placeholder(tensor.data.dtype)._copy_to(CPU, True)
    dense = values.get_tensor()
    dense._clear()
    fill(dense, tensor, place, shares)
    sparsity = tensor.sparsity
    if not sparsity:
        return values
    if sparsity.format == "coo":
        indices = core.eager.Tensor(sparsity.indices, place)
        return paddle.sparse.sparse_coo_tensor(indices, values, list(sparsity.shape)).detach()
    offsets, columns = (
        core.eager.Tensor(each, place) for each in sparsity.get_compressed_indices()
    )
    return paddle.sparse.sparse_csr_tensor(offsets, columns, values, list(sparsity.shape)).detach()


def from_eager(name: str, slot: str, value: Any) -> Tensor | None:
    """Read a tensor that the user declared. None for one with no storage."""
    value = value.detach()
    if value.is_sparse():
        coo = value if value.is_sparse_coo() else value.to_sparse_coo(value.ndim)
        coo, format = coo.coalesce(), "coo" if value.is_sparse_coo() else "csr"
        sparsity = Sparsity(format, tuple(value.shape), coo.indices().numpy().astype(np.int64))
        return Tensor(name, slot, from_paddle(coo.values().numpy()), sparsity=sparsity)
    if not value._is_initialized() and 0 not in value.shape:
        return None
    result = read_eager(value)
    data, lod = result.data, result.lod
    view = data.size and make_view(data.shape, value.strides, value.offset // data.itemsize)
    return Tensor(name, slot, np.asarray(data, order="C"), lod or (), view=view or None)


def reduce_tensor(value: Any) -> tuple[Any, ...]:
    """Describe a tensor for another process. Paddle's own pickles lose its place and its kind."""
    is_parameter = isinstance(value, EagerParamBase)
    metadata = (places.place_of(value) or "cpu", value.stop_gradient, is_parameter)
    return _rebuild_tensor, (from_eager("", "", value), *metadata)


def _rebuild_tensor(tensor: Tensor, place: str, stop_gradient: bool, is_parameter: bool) -> Any:
    value = to_eager(tensor, places.to_place(place))
    value = EagerParamBase.from_tensor(value) if is_parameter else value
    value.stop_gradient = stop_gradient
    return value


def read_eager(tensor: Any) -> Result:
    if tensor.is_dense():
        _require_a_real_shape(tensor.shape)
        return Result(from_paddle(tensor.numpy(False)), _get_lod(tensor.get_tensor()) or None)
    if tensor.is_selected_rows():
        return read_rows(tensor.get_selected_rows()) or Result(np.zeros(tensor.shape))
    # numpy() on a sparse tensor crashes.
    dense = from_paddle(tensor.detach().to_dense().numpy())
    return Result(dense, format="coo" if tensor.is_sparse_coo() else "csr")


def make_sparse_like(values: Array, pattern: Any, place: Any) -> Any:
    """Select the elements of `values` at the positions that the sparse tensor `pattern` stores."""
    pattern = pattern.detach()
    coo = pattern if pattern.is_sparse_coo() else pattern.to_sparse_coo(pattern.ndim)
    if coo.indices().ndim != 2:
        raise Unavailable("its sparse result has no indices, so no gradient can be made for it")
    stored = core.eager.Tensor(to_paddle(values[tuple(coo.indices().numpy())]), place)
    if pattern.is_sparse_coo():
        return paddle.sparse.sparse_coo_tensor(coo.indices(), stored, pattern.shape)
    return paddle.sparse.sparse_csr_tensor(pattern.crows(), pattern.cols(), stored, pattern.shape)

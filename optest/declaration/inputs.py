"""Reads a call's arguments into input tensors, and a tree that says where each one goes."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from optest import backends
from optest.arrays.dtypes import Array, is_numeric
from optest.backends.views import make_view
from optest.case import specs, tree
from optest.case.case import Argument, Call
from optest.case.tensor import Lod, Tensor, View
from optest.errors import DeclarationError

FORMS = (
    "a tensor, a NumPy array, (array, lod), a list of (name, array), or a spec like optest.Dense"
)
MAX_NESTING = 16
PLAIN = (type(None), bool, int, float, str)  # the usual constants, which need no closer look


class InputReader:
    """Collects the tensors of one declaration. Specs are drawn from `seed`."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.tensors: dict[str, Tensor] = {}
        self.frameworks: dict[str, str] = {}  # the back end of each that is a framework's tensor
        self.marked: set[str] = set()  # those that the user has marked as requiring a gradient
        self.on_devices: set[str] = set()
        self.lods: dict[specs.Sequence, Lod] = {}
        self._names: dict[int, str] = {}  # by the identity of what was declared
        self._open: set[int] = set()  # the containers being read, one of which may hold itself
        self._in_slots = False

    def read_arguments(self, positional: Mapping[str, Any], keywords: Mapping[str, Any]) -> Call:
        """Read the arguments of an ordinary call, each under the name of its parameter."""
        args, kwargs = (
            tuple((name, self._read_node(name, name, value)) for name, value in given.items())
            for given in (positional, keywords)
        )
        return Call(args, kwargs)

    def read_slots(self, declared: Any) -> Call:
        """Read a dict of `inputs`."""
        self._in_slots = True
        arguments = [
            (slot, self._read_slot(slot, value)) for slot, value in list_slots(declared, "inputs")
        ]
        return Call(tuple(arguments), by_name=True)

    def add_prefill(self, name: str, slot: str, spec: specs.Buffer) -> Argument:
        """Add the input that an operator writes the output `name` into."""
        if name in self.tensors:
            raise DeclarationError(f"the Buffer {name!r} has the name of an input; rename one")
        data = spec.draw(self._make_rng(name), spec.shape)
        return name, self._add_tensor(Tensor(name, slot, data, buffer=spec.mode))

    def get_lod(self, name: str, spec: specs.Dense) -> Lod:
        """Draw a spec's LoD, or return the one that it shares."""
        if not isinstance(spec, specs.Sequence):
            return ()
        if spec.owner not in self.lods:
            self.lods[spec.owner] = spec.draw_lod(self._make_rng(f"{name} lod"))
        return self.lods[spec.owner]

    def _make_rng(self, name: str) -> np.random.Generator:
        # A stream for each name: adding a slot changes the data of no other.
        return np.random.default_rng([self.seed, zlib.crc32(name.encode())])

    def _read_slot(self, slot: str, value: Any) -> tree.Node:
        if is_named_list(value):
            return tree.Branch(value, tuple(self._read_member(n, slot, each) for n, each in value))
        return self._read_member(slot, slot, value)

    def _read_member(self, name: str, slot: str, value: Any) -> tree.Node:
        if has_lod(value):
            return self._add_tensor(
                Tensor(name, slot, *parse_array_and_lod(value, f"input {name!r}"))
            )
        return self._read_node(name, slot, value)

    def _read_node(self, name: str, slot: str, value: Any) -> tree.Node:
        if id(value) in self._names:
            first = self.tensors[self._names[id(value)]]
            self.tensors[first.name] = attrs.evolve(first, aliases=(*first.aliases, name))
            return tree.Leaf(first.name)
        if type(value) in PLAIN or id(value) in self._open or len(self._open) > MAX_NESTING:
            return tree.Constant(value)
        if tensor := self._read_tensor(name, slot, value):
            return self._add_tensor(tensor)
        self._open.add(id(value))
        items = () if backends.find_owner(value) else tree.get_members(value) or ()
        nodes = [self._read_node(name + step, slot, each) for step, each in items]
        self._open.remove(id(value))
        if all(isinstance(node, tree.Constant) for node in nodes):
            return tree.Constant(value)
        return tree.Branch(value, tuple(nodes))

    def _add_tensor(self, tensor: Tensor) -> tree.Leaf:
        if tensor.name in self.tensors:
            raise DeclarationError(f"inputs has two tensors named {tensor.name!r}; rename one")
        self.tensors[tensor.name] = tensor
        return tree.Leaf(tensor.name)

    def _read_tensor(self, name: str, slot: str, value: Any) -> Tensor | None:
        if isinstance(value, specs.Dense):
            return self._draw_tensor(name, slot, value)
        # In a dict of inputs, NumPy's arrays and scalars are data: each slot gets its own tensor.
        if isinstance(value, np.ndarray) or (self._in_slots and isinstance(value, np.generic)):
            data = validate_array(value, f"input {name!r}")
            if not self._in_slots:
                self._names[id(value)] = name
            return Tensor(name, slot, data, view=_get_view(data))
        backend = backends.find_owner(value)
        if not backend or not isinstance(value, backend.tensor_type):
            return None
        if tensor := backend.as_input(name, slot, value):
            self._names[id(value)], self.frameworks[name] = name, backend.name
            if backend.requires_gradient(value):
                self.marked.add(name)
            if backend.place_of(value) != "cpu":
                self.on_devices.add(name)
        return tensor

    def _draw_tensor(self, name: str, slot: str, spec: specs.Dense) -> Tensor:
        if isinstance(spec, specs.Buffer):
            raise DeclarationError(f"input {name!r} is a Buffer; declare it in outputs")
        rng = self._make_rng(name)
        if isinstance(spec, specs.Sparse):
            sparsity = spec.draw_sparsity(rng)
            return Tensor(name, slot, spec.draw(rng, (spec.nnz,)), sparsity=sparsity)
        index_range = spec.range if isinstance(spec, specs.Index) else None
        data = spec.draw(rng, spec.shape)
        return Tensor(name, slot, data, self.get_lod(name, spec), index_range=index_range)


def list_slots(declared: Any, where: str) -> list[tuple[str, Any]]:
    if not isinstance(declared, Mapping):
        raise DeclarationError(f"{where} must be a dict of slots, not {type(declared).__name__}")
    for slot in declared:
        if not isinstance(slot, str):
            raise DeclarationError(f"the slot names of {where} must be strings, not {slot!r}")
    return list(declared.items())


def is_named_list(value: Any) -> bool:
    """Return whether `value` is a list of `(name, tensor)`."""
    return (
        isinstance(value, list)
        and all(isinstance(p, (tuple, list)) and len(p) == 2 and type(p[0]) is str for p in value)
        and not any(type(pair[1]) in PLAIN[1:] for pair in value)
    )


def has_lod(value: Any) -> bool:
    """Return whether `value` is `(array, lod)`, and not a pair of arguments."""
    if type(value) is not tuple or len(value) != 2 or not isinstance(value[0], np.ndarray):
        return False
    lengths = (length for _, length in tree.iterate_leaves(value[1]))
    is_nested = isinstance(value[1], (list, tuple))
    return is_nested and all(isinstance(length, (int, np.integer)) for length in lengths)


def parse_array_and_lod(value: tuple[Any, Any], owner: str) -> tuple[Array, Lod]:
    data = validate_array(value[0], owner)
    return data, specs.validate_lod(value[1], len(data) if data.ndim else 0, owner)


def validate_array(array: Any, owner: str) -> Array:
    # Plain arrays are spared the import of `np.ma`, which costs more than most checks.
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise DeclarationError(f"{owner} is a {type(array).__name__}; give {FORMS}")
    data = np.asarray(array)
    if not is_numeric(data.dtype) or not data.dtype.isnative:
        raise DeclarationError(f"{owner} has dtype {data.dtype}; give native-endian numbers")
    return data


def as_array(value: Any) -> Array:
    """Read values that the user expects, given as an array or as any framework's tensor."""
    backend = backends.find_owner(value)
    tensor = backend and isinstance(value, backend.tensor_type) and backend.as_input("", "", value)
    return tensor.as_numpy() if tensor else np.asarray(value)


def _get_view(data: Array) -> View | None:
    if data.flags.c_contiguous or any(step % data.itemsize for step in data.strides):
        return None
    return make_view(data.shape, [step // data.itemsize for step in data.strides])

"""Gradients for the frameworks that record a graph as they run."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from optest.backends.eager import Apply, EagerKernel, Pullback, TracedPullback
from optest.case.tensor import Tensor


class TapeKernel(EagerKernel):
    """A back end supplies how to mark a tensor, how to run the backward, and the graph's nodes."""

    @abstractmethod
    def track(self, device_tensor: Any) -> Any:
        """Make the tensor one that requires a gradient."""

    @abstractmethod
    def is_tracked(self, device_tensor: Any) -> bool: ...

    @abstractmethod
    def gradients(
        self, outputs: list[Any], inputs: list[Any], grads: list[Any], nested: bool
    ) -> Callable[[], Sequence[Any]]:
        """Build the call that runs the backward and keeps the graph."""

    @abstractmethod
    def get_graph_node(self, device_tensor: Any) -> Any:
        """Return the node of the graph that a tracked tensor's gradient goes to."""

    @abstractmethod
    def get_node_identity(self, node: Any) -> Hashable:
        """Return what tells a node from all others, for as long as the node is held."""

    @abstractmethod
    def list_node_parents(self, node: Any) -> Iterable[Any] | None:
        """List the nodes that a node passes gradients on to. None if it is a parameter's own."""

    def make_writable_copy(self, leaf: Any, like: Tensor) -> Any:
        """Make a tracked copy for an operator to overwrite, as it may not overwrite a leaf."""
        return self.call_user(leaf.clone)

    def vjp(
        self, apply: Apply, device_tensors: Sequence[Any], wrt: Sequence[int], nested: bool = False
    ) -> tuple[dict[str, Any], Pullback]:
        tensors, leaves, unwritten = list(device_tensors), [], {}
        for i in wrt:
            leaf = tensors[i] if self.is_tracked(tensors[i]) else self.track(tensors[i])
            leaves.append(leaf)
            declared = self.case.inputs[i]
            tensors[i] = (
                self.make_writable_copy(leaf, declared)
                if declared.name in self.case.inplace
                else leaf
            )
            if declared.name in self.case.state:
                unwritten[declared.name] = self.get_graph_node(tensors[i])
        outputs = apply(tensors)
        returned = {n: y for n, y in outputs.items() if isinstance(y, self.tensor_types)}
        tracked = {name: y for name, y in returned.items() if self.is_tracked(y)}

        def pullback(grads: Mapping[str, Any]) -> Callable[[], Sequence[Any]]:
            live = [name for name in grads if name in tracked]
            if not live:
                return lambda: [None] * len(leaves)
            return self.gradients(
                [outputs[n] for n in live], leaves, [grads[n] for n in live], nested
            )

        if self.case.op_type:  # its schema says which outputs have no gradient
            return outputs, pullback
        constant = [
            n for n in outputs if n not in tracked or self._is_at(tracked[n], unwritten.get(n))
        ]
        has_others = partial(self._has_other_leaves, tracked.values(), leaves)
        return outputs, TracedPullback(pullback, constant, has_others)

    def _is_at(self, device_tensor: Any, node: Any) -> bool:
        """Return whether the graph has recorded no write to `device_tensor` since `node`."""
        return node is not None and self.get_node_identity(
            self.get_graph_node(device_tensor)
        ) == self.get_node_identity(node)

    def _has_other_leaves(self, outputs: Iterable[Any], leaves: Iterable[Any]) -> bool:
        seen = {self.get_node_identity(node): node for node in map(self.get_graph_node, leaves)}
        pending = [self.get_graph_node(output) for output in outputs]
        while pending:
            node = pending.pop()
            if node is not None and self.get_node_identity(node) not in seen:
                seen[self.get_node_identity(node)] = node
                if (parents := self.list_node_parents(node)) is None:
                    return True
                pending += parents
        return False

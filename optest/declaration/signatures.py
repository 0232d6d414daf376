"""Binds a declared call to the parameters of one function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any

from optest import backends
from optest.case.case import Argument, Call, Case
from optest.case.tree import Constant
from optest.errors import DeclarationError, make_unknown_name_error

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def get_named_parameters(signature: Signature | None) -> dict[str, Parameter]:
    """Return the parameters that are neither *args nor **kwargs."""
    parameters = signature.parameters.values() if signature else ()
    return {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def get_argument_names(signature: Signature | None, count: int) -> list[str]:
    """Name the first `count` positional arguments after their parameters."""
    parameters = signature.parameters.values() if signature else ()
    names = [p.name for p in parameters if p.kind in POSITIONAL]
    variadic_name = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    return [*names, *(f"{variadic_name}[{i}]" for i in range(count - len(names)))][:count]


def bind_call(call: Call, signature: Signature | None, label: str) -> Call:
    """Bind a dict of inputs by name if every name is a parameter, and otherwise by position."""
    if not call.by_name:
        return call
    names = [name for name, _ in call.positional]
    if signature is None or not any(name in signature.parameters for name in names):
        return call
    parameters = get_named_parameters(signature)
    order = [p.name for p in parameters.values() if p.kind in POSITIONAL]
    if names == order[: len(names)]:
        return call
    if all(name in parameters for name in names):
        return _bind_by_name(dict(call.positional), parameters, call.keywords)
    for position, name in enumerate(names):
        # The name of a positional-only parameter, such as a ufunc's x1, is matched by chance.
        is_named = name in parameters and parameters[name].kind is not Parameter.POSITIONAL_ONLY
        if is_named and order[position : position + 1] != [name]:
            unknown_names = [each for each in names if each not in parameters]
            raise DeclarationError(
                f"{name!r} is input {position + 1}, but {label} has its parameter {name!r} "
                f"elsewhere: ({', '.join(parameters)}). To bind inputs by name, rename "
                f"{', '.join(map(repr, unknown_names))} too; to bind by position, rename {name!r}"
            )
    return call


def _bind_by_name(
    nodes: dict[str, Any], parameters: Mapping[str, Parameter], keywords: Sequence[Argument]
) -> Call:
    """Pass arguments by position as far as possible, since some functions take no keywords."""
    positional = []
    for parameter in (p for p in parameters.values() if p.kind in POSITIONAL):
        if parameter.name in nodes:
            positional.append((parameter.name, nodes.pop(parameter.name)))
        elif parameter.default is not parameter.empty and any(
            parameters[name].kind is Parameter.POSITIONAL_ONLY for name in nodes
        ):
            positional.append((parameter.name, Constant(parameter.default)))
        else:
            break
    return Call(tuple(positional), (*nodes.items(), *keywords))


def bind_backward_call(call: Call, signature: Signature | None) -> Call:
    """Bind the forward's call to `backward(*inputs, *output_grads)`, with the keywords it names."""
    call = bind_call(call, signature, "backward")
    if signature is None:
        return call
    has_var_keyword = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    keywords = {
        n: node for n, node in call.keywords if has_var_keyword or n in signature.parameters
    }
    positional = list(call.positional)
    # Keywords that precede the output gradients must be passed by position.
    for parameter in list(signature.parameters.values())[len(positional) :]:
        if parameter.name not in keywords or parameter.kind not in POSITIONAL:
            break
        positional.append((parameter.name, keywords.pop(parameter.name)))
    return Call(tuple(positional), tuple(keywords.items()))


def diagnose_signature_mismatch(case: Case) -> DeclarationError | None:
    """Return an error that explains a TypeError, if the call does not match the signature."""
    callee = case.callee
    if not callee or case.op_type or case.derivative:
        return None
    if not (signature := backends.load(callee.backend).get_signature(callee.function)):
        return None
    keywords = {**dict(callee.call.keywords), **case.attributes}
    try:
        signature.bind(*callee.call.positional, **keywords)
    except TypeError as error:
        has_var_keyword = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        for name in () if has_var_keyword else keywords.keys() - signature.parameters.keys():
            kind = "attribute" if name in case.attributes else "keyword"
            return make_unknown_name_error(kind, name, signature.parameters, callee.label)
        subject = "inputs and attrs" if case.call.by_name else "the arguments"
        return DeclarationError(f"{subject} do not fit {callee.label}: {error}")
    return None

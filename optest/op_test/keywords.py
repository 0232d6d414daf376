"""The keywords of Paddle's `check_output` and `check_grad`, in their positional order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from optest.errors import DeclarationError, make_unknown_name_error

UNSUPPORTED_FEATURES = {
    "check_prim": "prim decomposition",
    "check_prim_pir": "prim decomposition",
    "only_check_prim": "prim decomposition",
    "check_cinn": "CINN",
    "check_auto_parallel": "auto-parallel",
    "check_pir_onednn": "oneDNN under PIR",
    "check_symbol_infer": "symbolic shape inference",
}
# From older harnesses and vendors' own. Eager, static and in-place runs are made without them.
VENDOR_KEYWORDS = ("check_eager", "check_inplace", "compare_static")
OUTPUT_KEYWORDS = (
    "atol", "rtol", "no_check_set", "equal_nan", "check_dygraph", "check_prim", "check_prim_pir",
    "inplace_atol", "check_cinn", "only_check_prim", "check_pir", "check_auto_parallel",
    "check_pir_onednn", "check_symbol_infer", *VENDOR_KEYWORDS,
)  # fmt: skip
OUTPUT_KEYWORDS_WITH_PLACE = (
    *OUTPUT_KEYWORDS[:7], "only_check_prim", "inplace_atol", "check_cinn", *OUTPUT_KEYWORDS[10:],
)  # fmt: skip
GRAD_KEYWORDS = (
    "inputs_to_check", "output_names", "no_grad_set", "numeric_grad_delta", "in_place",
    "max_relative_error", "user_defined_grads", "user_defined_grad_outputs", "check_dygraph",
    "check_prim", "check_prim_pir", "only_check_prim", "atol", "check_cinn", "check_pir",
    "check_auto_parallel", "check_pir_onednn", *VENDOR_KEYWORDS,
    "structure",  # which is optest's own
)  # fmt: skip
GRAD_KEYWORDS_WITH_PLACE = (*GRAD_KEYWORDS[:12], "numeric_place", *GRAD_KEYWORDS[12:])


def bind_arguments(
    names: Sequence[str], args: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    for name in keywords.keys() - set(names):
        raise make_unknown_name_error("keyword", name, names)
    if len(args) > len(names) or keywords.keys() & set(names[: len(args)]):
        raise DeclarationError(f"too many positional arguments; the order is {', '.join(names)}")
    return {**dict(zip(names, args, strict=False)), **keywords}

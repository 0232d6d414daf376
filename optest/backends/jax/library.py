"""JAX's operators by name."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp

from optest.backends.library import Library
from optest.case.call_lines import NamedConstant

OPERATOR_MODULES = (
    "jax.numpy",
    "jax.lax",
    "jax.nn",
    "jax.scipy",
    "jax.image",
    "jax.ops",
    "jax._src",
)


class JaxLibrary(Library):
    name = "jax"
    namespaces = (
        *("numpy", "numpy.linalg", "numpy.fft", "lax", "lax.linalg", "nn", "image", "ops"),
        *("scipy.linalg", "scipy.special", "scipy.signal", "scipy.fft"),
    )

    def is_operator(self, namespace: str, name: str, function: Any) -> bool:
        module = str(getattr(function, "__module__", ""))
        return not name.startswith(("_", "from")) and module.startswith(OPERATOR_MODULES)

    def get_constant(self, constant: NamedConstant) -> Any:
        value = getattr(jnp, constant.name, None)
        return value if constant.kind == "Dtype" and hasattr(value, "dtype") else None

    def format_constant(self, constant: NamedConstant) -> str:
        return f"jax.numpy.{constant.name}"

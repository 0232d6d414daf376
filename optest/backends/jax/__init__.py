"""The JAX back end."""

from optest.backends.jax.backend import JaxBackend

BACKEND = JaxBackend()

"""Dtypes, and the primitives that read whole tensors."""

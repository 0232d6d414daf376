"""The immutable case: its call, tensors and specs."""

"""Parses a user's declaration into an immutable `Case`."""

"""The checks. Each is a function of a `Context`, and knows no framework."""

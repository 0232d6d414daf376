"""`check_edge_cases`: hard inputs derived from an ordinary declaration."""

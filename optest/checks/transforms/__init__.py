"""`check_transforms`: the operator under forward mode, under vmap, and without values."""

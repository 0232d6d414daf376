"""`check_grad`: the backward of each route, held to finite differences."""

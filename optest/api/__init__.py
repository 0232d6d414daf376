"""The public interfaces: `check`, `Op`, the unittest classes and the pytest plug-in."""

"""`optest sweep` and `optest record`: checks for calls that nobody has declared."""

"""The version, apart from the package's own module so that any layer may read it."""

VERSION = "0.3.0.dev0"

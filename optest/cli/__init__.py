"""The `optest` command, with one module for each subcommand."""

"""A small billing agent, for the `demo` command."""

"""Servers. They need the `server` extra."""

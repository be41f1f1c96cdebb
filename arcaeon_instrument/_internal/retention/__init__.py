"""Removing what must not be kept: the content of some calls (`erase`), or whole generations (`retire`)."""

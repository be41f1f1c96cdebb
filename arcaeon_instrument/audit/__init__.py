"""FORWARDING."""

__all__ = []

"""Turning calls into rows: what is kept of their values, and when it reaches the disk."""

"""Observers: each turns its host's events into calls, and knows nothing of files or hashes."""

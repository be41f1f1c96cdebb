"""The commands. Each parses, calls the layers below, and prints."""

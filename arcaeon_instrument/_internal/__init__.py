"""The implementation. Nothing in this package is public, and any of it can change in any release."""

"""Witnesses: parties that remember what a ledger looked like, where its holder cannot change that."""

"""Verification: whether a store, a ledger file or a proof is the original.

`store` is the place to start reading. It decides which ledgers there should be, and runs `ledger` on each.
That uses `rows`, `signatures` and `witnesses`, and fills in a report from `results`. `proofs` checks what
was handed over without the store.
"""

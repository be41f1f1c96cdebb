"""Evidence that is handed over: packs, report pages, and the proofs of single calls and runs.

`excerpt` has the format that a pack and a report share, `build` makes them, and `check` and `completeness`
verify them offline. `prove` makes the proof of one call or run, which `verify.proofs` checks.
"""

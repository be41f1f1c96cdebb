"""Finding calls and runs in a store.

`filters` says what is asked for, with the help of `times`. `finder` finds the rows, `records` puts them
together into calls and runs, and `replay` judges the calls again under a policy.
"""

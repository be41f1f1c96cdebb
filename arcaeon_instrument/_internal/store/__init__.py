"""Where ledgers and their content are kept.

`protocol` defines a store's roles, and `opening` opens one. `folder` and `postgres` are the two kinds of
store. They share `rules`, `queries` and `batching`. The modules `files`, `locks` and `ledger_file` work on
single files.
"""

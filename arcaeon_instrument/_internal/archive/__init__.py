"""Keeping a store on write-once storage.

`segments` is the layout of an archive and the format of its objects. `upload` adds what is new. `download`
fetches one generation, for the verifier and for `restore`, which rebuilds a store.
"""

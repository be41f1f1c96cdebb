"""Reading a store back: what happened, and whether the record is intact."""

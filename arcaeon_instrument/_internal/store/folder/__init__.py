"""The store as a folder.

- `store` implements the roles of a store, and `layout` says where each file is.
- `writer` appends rows and content. `journal` lets a busy writer sync one file in place of two.
- `recovery` repairs what a crash or a power cut left, and finds the generation to write to.
- `content` reads, erases and removes envelopes.
- `index` and `inbox` are the parts that use SQLite. They are imported only when they are needed.
"""

from arcaeon_instrument._internal.store.folder.store import FolderStore, store_around

__all__ = ["FolderStore", "store_around"]

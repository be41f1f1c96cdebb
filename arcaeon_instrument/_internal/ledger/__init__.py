"""The stored format, as pure functions. Nothing here opens a file or a socket."""

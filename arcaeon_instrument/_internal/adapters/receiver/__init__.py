"""Recording spans that ran in another process, for `serve` and `import`.

`otlp` decodes requests and files. `intake` masks the spans and keeps them in the store's inbox until
`trace` says that their calls can be written. The HTTP server is in `servers.receiver`.
"""

"""A server process's life: listening, serving, draining, logs and metrics.

`server` is common to all. `standalone` is the entry point of `batchwire serve`, with its `siblings`, its
`checking` of the config and its `reloading`. `embedded` is that of a loader's private server.
"""

"""Starts, runs and stops a server process.

`server` is what every server does, with `listening` to bind its addresses. `embedded` is the entry point of a
loader's private server. `standalone` is that of `batchwire serve`, which adds `logs`, `metrics`,
`secondaries` for `--processes`, `checking` and `import_check` to test the config, and `reloading`.
"""

"""Users' Python, run in long-lived worker processes. The server itself never loads it.

The `registry` gives each name a `pool` of workers, each of which is a `process`. `indexable`, `iterable` and
`map` put them to work, and `columns` turns their answers into rows. `worker` is what runs in those processes.
"""

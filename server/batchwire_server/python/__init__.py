"""Users' Python, run in long-lived worker processes. The server itself never loads it.

`registry` keeps a `pool` of workers for each name. `process` is the server's handle on one worker, and
`channel` carries its messages. `indexable`, `iterable` and `map` send the requests, and `columns` turns the
answers into rows. The package `worker` is what runs in those processes.

Every worker imports this file, so it must import nothing.
"""

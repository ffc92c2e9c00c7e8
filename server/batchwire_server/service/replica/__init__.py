"""What a replica knows of its own streams, in all its processes.

Each stream has an `Activity`, which `batchwire status` and the metrics show. The `Ledger` counts streams, for
the caps of grants and for clients that even out the replicas. Calls reach both through the `Roster`, which
under `--processes` asks the first process over a `Line`.
"""

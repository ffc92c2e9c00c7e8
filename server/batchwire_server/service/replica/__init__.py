"""What a replica knows of its own streams, in all its processes.

Each stream has an `activity`, which `batchwire status` and the metrics show. `admission` counts streams, for
the caps of grants and for clients that rebalance. Calls reach both through the `registry`, which under
`--processes` asks the primary process by `pipe_rpc`.
"""

"""Turns a request into chunks of batches. It knows nothing of the network, nor of any one format or store.

`datasets` opens what a request describes, as a snapshot, and puts `sources` around its readers. `streaming`
serves one Read from a snapshot. `cache` keeps decoded rows within the memory budget. One `Engine` owns what
they share. In a finisher, `upstream` opens the snapshot from another server instead.
"""

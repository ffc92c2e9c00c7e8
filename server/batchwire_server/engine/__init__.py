"""Turns a request into chunks of batches. It knows nothing of the network, nor of any one format or store.

`datasets` opens what a request describes, as a snapshot. `streaming` serves one Read from a snapshot. `cache`
decides how rows are read, and keeps them within the memory budget. One `Engine` owns what they share.
"""

"""The client's lowest layer, and the only private package of it that the server imports.

`data`, `spec` and `position` describe what to read, `wire` turns that into messages, `frames` turns
messages into checked bytes, and `errors` cross the wire in the other direction. `columns` holds the one
conversion between Arrow and numpy. Nothing here imports `_loader` or `_transport`, and pyarrow is imported
only where a column needs it.
"""

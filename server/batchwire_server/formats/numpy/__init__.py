"""The formats that numpy writes: `npy`, `npz`, `npy_files` and `npz_files`, and `headerless` arrays.

`header` parses an array's header, and `dtypes` says how its values are delivered. `schema` makes columns of
the arrays. `reading` serves their rows, streamed from a `stored_array` or read one by one. `regions` reads
part of a row, for a Crop.
"""

"""Describes what to read. `dataset` has `Dataset` and `Mix`.

A dataset holds `filters`, `choices` of rows, a `pack`, and the refusals that it will `accept`. `shares`
divides a mix's draws, and `rules` numbers the versions of the defaults. `tokenizer` and `tokenizer_config`
load a tokenizer's JSON, and `unread_formats` has advice for formats that Batchwire does not read.
"""

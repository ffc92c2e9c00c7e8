"""The base for formats whose files decode to groups of Arrow rows, as parquet's do.

A format describes each file with `header.group_header`, and subclasses `reading.RowGroupReader` to decode
one group. The base finds one schema for all the shards (`schema`, `types`), adds the columns that Hive
folders name (`partitions`), follows a table's renaming of fields (`column_mapping`), converts what is decoded
to that schema (`arrays`), and numbers Hugging Face's classes (`class_labels`).
"""

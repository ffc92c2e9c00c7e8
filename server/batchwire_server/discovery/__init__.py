"""From a dataset's sources to its shards, in two steps.

1. `listing.list_files` finds the files. `detection` says which are shards and of what format, and
   `foreign_files` names what cannot be read. `checks` refuses a folder that would give the wrong rows, and
   `duplicates` leaves out a file that is reached a second time. `metadata` joins a folder's files to a table
   of their columns, and `hub` picks one split of a Hugging Face repository.
2. `describing.take_inventory` has the `Format` read each one's header, after `pairing` for parallel arrays.

The result is an `Inventory`, which opens as a `Reader`. A `manifest` is an inventory written down, and stands
in for both steps. A loader stops at the first problem; for `inspect`, a `Report` collects them all instead.
"""

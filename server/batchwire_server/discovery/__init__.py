"""From a dataset's sources to its shards, in two steps.

1. `listing.list_files` finds the files, and `detection` says which are shards and of what format.
   `suspicions` warns of a folder that is not what it seems, and `strangers` names what cannot be read.
2. `describing.take_inventory` has the `Format` read each one's header, after `pairing` for parallel arrays.

The result is an `Inventory`, which opens as a `Reader`. A `manifest` is an inventory written down, and stands
in for both steps. A loader stops at the first bad file; for `inspect`, a `Report` collects them all instead.
"""

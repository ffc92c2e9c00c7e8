"""Order version 3, for weighted shuffles. Golden tests hold it still.

`row_shares` says how often each row comes in an epoch. `order` lays those repeats out in the stored order,
and shuffles them as version 1 would shuffle that many rows.
"""

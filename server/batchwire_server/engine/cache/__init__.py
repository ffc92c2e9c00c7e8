"""How rows get from a reader to a stream, within the memory budget.

A `FileSource` gives a stream a hold on the rows that it will need. `read_policy` decides whether those are
read row by row, or loaded as `blocks`. A block is kept as `parts`, in memory as far as the `budget` allows,
and else in a `spill` file. `idlers` are the streams that give their memory up first.
"""

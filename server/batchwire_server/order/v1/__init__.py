"""Order version 1, with all that it freezes but `base.hashing` and the client's `_shared.data.shares`.

Golden tests hold it still. `order` is the way in. `grain` chooses the sizes of blocks and windows, and
`block_sequence` shuffles the blocks. `epoch` cuts that sequence into lanes and `windows`, and `steps` deals
their rows out to the ranks. `mixing` interleaves several datasets, and `ahead` makes that cheap. Every
shuffle is a `permutation`.
"""

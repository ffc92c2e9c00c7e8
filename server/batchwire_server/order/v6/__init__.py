"""Order version 6, for a `Batching`. Golden tests hold it still.

The blocks are dealt once, whatever the seed, into *pools* of a few hundred batches' rows. `buckets` sorts a
pool's rows by length and fixes the sizes of its batches, so every epoch has as many. Each epoch deals a
bucket's rows among its batches afresh. From there on a batch stands where other orders have a row, and a pool
where they have a block: `order` shuffles them as version 2 shuffles a source, and `steps` shares them among
the ranks.
"""

"""The wrappers that go around a dataset's reader. Each is a `Source` (`base/source.py`) with one concern.

| wrapper | does |
|---|---|
| `cached` | Gives rows from decoded blocks, which it loads ahead and keeps within the memory budget |
| `mapped` | Copies rows from memory maps of their files |
| `concat` | Lays a mix's readers end to end, so that a chunk takes from all of them at once |
| `contexts` | Gives each row with its neighbours, from a source for each set of offsets |
| `cropped` | Reads only the region of each row that a Crop keeps |
| `memoized` | Adds what ops made of the rows in earlier epochs, and skips reading where that is enough |
| `shared` | Lets readers that select from the same files share one decoding of them |
| `in_memory` | Is no wrapper: it has one step's rows, from an iterable or from another server |

`composing` chooses among them on opening. Filters, splits and packs are wrappers too, in `selection/`.
"""

"""The formats that people have and Batchwire does not read, each with the shortest way forward."""

from typing import NamedTuple


class UnreadFormat(NamedTuple):
    title: str
    advice: str

    @property
    def refusal(self) -> str:
        return f"Batchwire does not read {self.title}. {self.advice}"


def _by_index(opened: str) -> str:
    return f"Wrap {opened} in Dataset.from_indexable, which keeps the shuffle and resuming."


UNREAD_FORMATS = {
    extension: unread
    for extensions, unread in {
        "orc": UnreadFormat(
            "ORC",
            "Convert it to parquet once: pyarrow.parquet.write_table(pyarrow.orc.read_table(path), ...).",
        ),
        "avro": UnreadFormat(
            "Avro", "Convert it to parquet once: polars.read_avro(path).write_parquet(...)."
        ),
        "h5 hdf5 hdf": UnreadFormat(
            "HDF5", _by_index("an object that reads a row with h5py") + " Or save its arrays with numpy.save."
        ),
        "zarr": UnreadFormat("Zarr", _by_index("an object that reads a row of zarr.open(path)")),
        "mds": UnreadFormat("Mosaic's MDS", _by_index("streaming.LocalDataset(folder)")),
        "lance": UnreadFormat("Lance", "Export it to parquet once, with pyarrow.dataset.write_dataset."),
        "lmdb mdb": UnreadFormat("LMDB", _by_index("an object that reads a row with lmdb")),
        "pt pth pkl pickle": UnreadFormat(
            "pickles, since loading one runs its code", "Save its arrays with numpy.save or numpy.savez."
        ),
        "safetensors": UnreadFormat("safetensors", "Save its arrays with numpy.save or numpy.savez."),
        "zip": UnreadFormat("ZIP archives", "Unpack it, and name the folder."),
    }.items()
    for extension in extensions.split()
}
"""By a file's extension, or by the name that someone might give as `format`."""

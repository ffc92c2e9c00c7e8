"""Hugging Face repositories, which hold several configs and splits. They may lie in any store.

`card` reads the configs that a README declares, and `splits` says which files each split has. `picking` finds
the one that `subset` and `split_name` name, in the listing of a `repository`, and `settings` honours or
refuses what the card says of how to read it.

The files and their order are those of `datasets.load_dataset`. `checks.hub` asks the same `card` and
`splits`, to refuse a folder in which none has been picked.
"""

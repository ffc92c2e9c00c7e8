"""`make bench`: Batchwire beside whichever peers are installed.

`cases` says what is compared with what. `__main__` has `verify` check our batches, times the trials, and
keeps them in `results`, from which `tables` and `chart` are drawn.
"""

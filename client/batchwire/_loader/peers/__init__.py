"""Stops ranks that should share one epoch but disagree about it, whichever servers they read from.

Ranks leave notes in their process group's key-value `store`. No rank waits for another, so whichever comes
later does the comparing, and raises. `comparing` says what is compared, and when.
"""

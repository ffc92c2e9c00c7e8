"""The Image op. `stage` takes each row through `decoding`, the crop that `geometry` draws, a resize and a
flip.

`coded_size` refuses a damaged header before memory is set aside for its pixels.
"""

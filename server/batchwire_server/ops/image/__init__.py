"""The Image op. `stage` takes each row through `decoding`, the crop that `geometry` draws, `resizing` and a
flip, and `labels` does the same to its masks and boxes.

`coded_size` refuses a damaged header before memory is set aside for its pixels. `oddities` tells files that
are only unusual from damaged ones, and `stored` reads pixels without converting them.
"""

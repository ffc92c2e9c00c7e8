"""The Image op.

`stage` binds it. `rendering` takes each row through `decoding`, `orientation`, the crop that `geometry`
draws, `resizing` and a flip. `masks` and `boxes` do the same to its labels. `jpeg_box.c` decodes only the
cropped part of a JPEG, and `resample.c` resizes as Pillow does.

`coded_size` refuses a damaged header before memory is set aside for its pixels. `benign_errors` tells files
that are only unusual from damaged ones, and `stored` reads pixels without converting them.
"""

"""The Audio and Video ops, which are bound in `audio` and `video`.

`formats` tells a file's format from its first bytes, and refuses one that is cut short. `wav` and `mp3` know
those two formats' headers. A file is then opened as a `Sound`, in `sounds`, or as a `Clip`, in `clips`.
libsndfile decodes most sound, and `flac.c` is a quicker way to its samples of FLAC. `ffmpeg` opens the
rest, so that it can reach nothing but the row's bytes. `synchrony` refuses to cut one file's sound and its
frames apart.
"""

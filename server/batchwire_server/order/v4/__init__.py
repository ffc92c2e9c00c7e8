"""Order version 4, for data that is sorted by class. Golden tests hold it still.

A model learns best if each class comes up all through an epoch. So `order` makes blocks several times smaller
than a class, and `spreading` sends neighbouring blocks to places that lie far apart. The rest is version 1.
"""

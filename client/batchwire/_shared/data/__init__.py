"""What to read: `Dataset` and `Mix` in `dataset`, and the descriptions that they hold."""

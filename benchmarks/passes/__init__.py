"""One pass over data that no cache holds, beside a hand-written reader. `make bench` runs this first."""

"""The raw trials, in a JSON file that is saved after each round, and the medians that follow from them."""

import json
import statistics
from typing import NamedTuple

from benchmarks.compare.cases import HEADLINES, cached, one_pass
from benchmarks.loaders import LOADERS


class Outcome(NamedTuple):
    """The medians of a comparison, in rows a second."""

    ours: float
    peer: float
    peer_label: str

    @property
    def ratio(self):
        return self.ours / self.peer


class Results:
    """For each case, when it began and its rounds. A round has a trial's figures for each run.

    Timing a case again replaces its rounds and keeps the other cases', so a ratio never spans two sittings.
    """

    def __init__(self, path):
        self.path = path
        self.cases = json.loads(path.read_text()) if path.exists() else {}

    def save(self, name, began, rounds):
        self.cases[name] = {"began": began, "rounds": rounds}
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps(self.cases, indent=1))
        partial.replace(self.path)

    def rounds(self, name):
        return self.cases[name]["rounds"] if name in self.cases else []

    def median(self, name, run, epoch):
        """None if the run was not made."""
        rates = [trials[str(run)][epoch] for trials in self.rounds(name) if str(run) in trials]
        return statistics.median(rates) if rates else None

    def outcome(self, name, comparison):
        """None unless our run was made, and some peer's."""
        ours = self.median(name, comparison.ours, comparison.epoch)
        peers = {run: rate for run in comparison.peers if (rate := self.median(name, run, comparison.epoch))}
        if not ours or not peers:
            return None
        best = max(peers, key=peers.get)
        return Outcome(ours, peers[best], comparison.peer_label or LOADERS[best.loader].label)

    def headlines(self):
        """For each workload that has either, the outcomes of one pass and of cached epochs."""
        pairs = {
            label: (self.outcome(f"big-{data}", one_pass(data)), self.outcome(data, cached(data)))
            for data, label in HEADLINES.items()
        }
        return {label: pair for label, pair in pairs.items() if any(pair)}

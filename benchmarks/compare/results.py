"""The raw trials, in a JSON file that is saved after each round, and the medians that follow from them."""

import json
import statistics
from typing import NamedTuple

from benchmarks.compare.cases import HEADLINES, PEERS, cached
from benchmarks.harness import DATA
from benchmarks.loaders import LOADERS

RESULTS = DATA / "results.json"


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

    def cold_pass(self, name, figure="rows_per_s"):
        """None if it was not made. Each of its rounds has our trial and then the peers'."""
        if not (rounds := self.rounds(f"pass-{name}")):
            return None

        def median(run, figure="rows_per_s"):
            return statistics.median(trials[run][figure] for trials in rounds)

        ours, *peers = rounds[0]
        best = max(peers, key=median)
        return Outcome(median(ours, figure), median(best, figure), best)

    def headlines(self):
        """The outcomes of the cold passes and of cached epochs, by their labels, where there are any."""
        groups = {
            "One pass from a cold disk": {label: self.cold_pass(name) for name, label in HEADLINES.items()},
            "Cached epochs": {HEADLINES[name]: self.outcome(name, cached(name)) for name in PEERS},
        }
        return {
            title: {label: outcomes[label] for label in HEADLINES.values() if outcomes.get(label)}
            for title, outcomes in groups.items()
            if any(outcomes.values())
        }

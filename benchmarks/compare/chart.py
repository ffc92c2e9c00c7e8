"""Draws the headline comparisons: the cold passes, and cached epochs beside it."""

from matplotlib.figure import Figure

from benchmarks.compare.tables import rate, times

OURS, PEER = "#0b5cad", "#e08214"
BAR_HEIGHT = 0.36


def draw_pair(panel, place, outcome):
    """Each pair is scaled to its longer bar, since the workloads' rates are thousands of times apart."""
    longer = max(outcome.ours, outcome.peer)
    places = place - BAR_HEIGHT / 2, place + BAR_HEIGHT / 2
    bars = panel.barh(places, [outcome.ours / longer, outcome.peer / longer], BAR_HEIGHT, color=[OURS, PEER])
    labels = (
        f"Batchwire {rate(outcome.ours)} ({times(outcome.ratio)}x)",
        f"{outcome.peer_label} {rate(outcome.peer)}",
    )
    panel.bar_label(bars, labels, padding=3, fontsize=9)


def draw_chart(headlines, path):
    rows = max(map(len, headlines.values()))
    figure = Figure(figsize=(6 * len(headlines), 0.9 + 0.55 * rows), layout="constrained")
    (panels,) = figure.subplots(1, len(headlines), squeeze=False)
    for panel, (title, outcomes) in zip(panels, headlines.items(), strict=True):
        for place, outcome in enumerate(outcomes.values()):
            draw_pair(panel, place, outcome)
        panel.set_title(title, loc="left")
        panel.set(xticks=[], xlim=(0, 1.9), ylim=(rows - 0.5, -0.5))
        panel.set_yticks(range(len(outcomes)), list(outcomes))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Shuffled rows per second, against the best peer on each workload", fontsize=10)
    figure.savefig(path, dpi=110)

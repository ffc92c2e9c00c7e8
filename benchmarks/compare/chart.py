"""Draws the headline comparisons: one pass over data larger than the cache, and cached epochs beside it."""

from matplotlib.figure import Figure

from benchmarks.compare.tables import rate, times

TITLES = "One pass over data 4x the cache", "Cached epochs"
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
    figure = Figure(figsize=(10, 0.9 + 0.55 * len(headlines)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, title, outcomes in zip(panels, TITLES, zip(*headlines.values(), strict=True), strict=True):
        for place, outcome in enumerate(outcomes):
            if outcome:
                draw_pair(panel, place, outcome)
            else:
                panel.text(0.02, place, "not measured", color="gray", fontsize=9, va="center")
        panel.set_title(title, loc="left")
        panel.set(xticks=[], xlim=(0, 1.75), ylim=(len(headlines) - 0.5, -0.5))
        panel.set_yticks(range(len(headlines)), list(headlines))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Shuffled rows per second, against the best peer on each workload", fontsize=10)
    figure.savefig(path, dpi=110)

"""Draws the comparisons as one chart."""


def draw(comparisons, path):
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "batchsender"})
    from matplotlib import pyplot

    heights = [len(results) for results in comparisons.values()]
    figure, panels = pyplot.subplots(
        len(heights),
        figsize=(7, 0.3 * sum(heights) + 0.45 * len(heights)),
        height_ratios=heights,
        layout="constrained",
        squeeze=False,
    )
    figure.suptitle("Client CPU for each 200-byte message, in µs (each panel has its own scale)")
    for [panel], (title, results) in zip(panels, comparisons.items(), strict=True):
        costs = [figures["cpu"] for figures in results.values()]
        colours = ["#1f6feb" if name.startswith("batchsender") else "#afb8c1" for name in results]
        bars = panel.barh(list(results), costs, color=colours)
        panel.bar_label(bars, fmt="%.2f", padding=3)
        panel.set_title(title, loc="left", fontsize=10, fontweight="bold")
        panel.set(xticks=[], xlim=(0, max(costs) * 1.15), frame_on=False)
        panel.tick_params(length=0)
        panel.invert_yaxis()
    figure.savefig(path, metadata={"Date": None}, bbox_inches="tight", pad_inches=0.2)

"""The serving benchmark as bars."""

from pathlib import Path

from matplotlib.figure import Figure

MEASURES = [
    ("requests a second, 64 clients (more is better)", "{:,.0f}"),
    ("median ms, 1 client (less is better)", "{:.2f}"),
]


def draw(panels: dict[str, dict[str, tuple[float, float]]], path: Path) -> None:
    figure = Figure((10, 6.4), layout="constrained")
    for row, (title, servers) in zip(figure.subplots(len(panels), 2, sharey="row"), panels.items(), strict=True):
        colours = ["#2563eb" if name.startswith("convserve") else "#94a3b8" for name in servers]
        for index, (axes, (measure, style)) in enumerate(zip(row, MEASURES, strict=True)):
            bars = axes.barh(list(servers), [figures[index] for figures in servers.values()], color=colours)
            axes.bar_label(bars, fmt=style, padding=3)
            axes.set(xticks=[], xlabel=measure, xmargin=0.15)
            axes.tick_params(length=0)
            axes.spines[:].set_visible(False)
        row[0].invert_yaxis()
        row[0].set_title(f"{title}, one core", loc="left", fontweight="bold")
    figure.savefig(path, dpi=100)

"""Plot KL divergence against stored bits per weight, with one panel per model."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from .results import Result, get_short_name

# Okabe and Ito's colours, which stay distinct under colour blindness. Peers are dashed and hollow.
PEER_STYLES = {
    "AutoRound": ("#009E73", "^"),
    "GPTQ": ("#0072B2", "s"),
    "HQQ": ("#777777", "v"),
    "llama.cpp": ("#CC79A7", "D"),
}
COSVQ_STYLES = {
    "CoS-VQ paper": ("#56B4E9", "P"),
    "CoS-VQ fast": ("#E69F00", "o"),
    "CoS-VQ standard": ("#D55E00", "o"),
    "CoS-VQ max": ("#000000", "*"),
}


def draw_plot(by_model: dict[str, list[Result]]) -> Figure:
    figure = Figure(figsize=(5.2 * len(by_model), 4.6), layout="constrained")
    (panels,) = figure.subplots(1, len(by_model), squeeze=False, sharex=True)
    lines: dict[str, Line2D] = {}
    for panel, (model, results) in zip(panels, by_model.items(), strict=True):
        _draw_panel(panel, results)
        panel.set_title(get_short_name(model))
        lines |= {str(line.get_label()): line for line in panel.get_lines()}
    panels[0].set_ylabel("KL in nats (lower is better)")
    figure.legend(handles=lines.values(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def save_plot(by_model: dict[str, list[Result]], path: Path) -> None:
    draw_plot(by_model).savefig(path, dpi=150, metadata={"Software": None})


def _draw_panel(panel: Axes, results: list[Result]) -> None:
    for method, (color, marker) in (COSVQ_STYLES | PEER_STYLES).items():
        points = [result for result in results if result["method"] == method]
        if not points:
            continue
        bits = [point["bits_per_weight"] for point in points]
        scores = [point["scores"] for point in points]
        style = {"linestyle": "--", "markerfacecolor": "white"} if method in PEER_STYLES else {"zorder": 3}
        label = method + _format_caveat(points[0])
        panel.plot(bits, [score["kl"] for score in scores], color=color, marker=marker, label=label, **style)
        panel.vlines(bits, *zip(*(score["kl_interval"] for score in scores), strict=True), color=color)
    panel.set_yscale("log")
    panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    panel.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    panel.yaxis.set_minor_formatter(NullFormatter())
    panel.set_xlabel("Stored bits per decoder weight")
    panel.grid(color="#E4E4E4")
    panel.spines[["top", "right"]].set_visible(False)


def _format_caveat(result: Result) -> str:
    """Label a shortened run, because the plot is also shown without the page that explains it."""
    return f" (short run: {result['settings']['iters']} steps)" if "iters" in result["settings"] else ""

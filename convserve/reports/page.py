"""An evaluation as one HTML page that needs no other file and runs no script."""

import base64
import io
from collections.abc import Mapping, Sequence
from html import escape
from itertools import groupby
from pathlib import Path

from convserve.items import Item
from convserve.reports import plots
from convserve.reports.evaluation import Doubts, Evaluation, Mistake
from convserve.reports.pictures import picture

MATRIX_CLASSES = 40
AT_EPOCHS = "_at_epochs"  # A curve's name with this ending holds the epoch of each of its points.
MEANINGS = {
    "accuracy": "The share of the samples that got their own label.",
    "balanced_accuracy": "The mean of the classes' recalls. A rare class counts as much as a common one.",
    "worst_recall": "The share that was right in the class that did worst.",
    "majority_baseline": "What always answering the commonest class would get. The accuracy should be well above it.",
    "calibration_error": "How far the stated probabilities are from how often they come true. Lower is better.",
}
STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 1080px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h2 { margin: 2rem 0 0; font-size: 1.15rem } h3 { margin: 1rem 0 .3rem; font-size: 1rem }
h2 + p { margin: .1rem 0 .7rem } h2 + p, small { opacity: .75; font-size: .87rem }
.row { display: flex; flex-wrap: wrap; gap: .7rem; align-items: flex-start }
.figures, .mistakes { display: grid; gap: .7rem; grid-template-columns: repeat(auto-fill, minmax(165px, 1fr)) }
.figures { grid-template-columns: repeat(auto-fit, minmax(165px, 1fr)) }
.figures div { border: 1px solid #8884; border-radius: 8px; padding: .5rem .8rem }
.figures b { font-size: 1.5rem } .figures b, .figures small { display: block }
.columns { gap: 0 3rem } .columns > div { flex: 1 1 20rem; min-width: 0 } .columns > :first-child { flex-grow: 3 }
figure { margin: 0; max-width: 100% } figcaption { font-size: .87rem } img { max-width: 100%; border-radius: 4px }
.paths { overflow-wrap: anywhere; max-height: 30rem; overflow-y: auto } li { margin-bottom: .4rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: .2em .5em; text-align: right } tr + tr { border-top: 1px solid #8883 }
tbody th { overflow-wrap: anywhere }
.matrix { container-type: inline-size; overflow-x: auto }
.matrix table { font-size: clamp(8px, 100cqw / var(--ems), 15px) }
.matrix :is(td, thead th) { min-width: 1.3em; padding: .3em; text-align: center }
.matrix tbody th { position: sticky; left: 0; background: Canvas; min-width: var(--names); max-width: var(--names) }
.matrix thead th { vertical-align: bottom } .long span { writing-mode: vertical-rl; rotate: 180deg; text-align: left }
svg { max-width: 100% } svg text { font-size: 11px; fill: currentColor; opacity: .8; text-anchor: middle }
svg .up { text-anchor: end } .axes { fill: none; stroke: #888 } .grid { stroke: #8883 }
polyline { fill: none; stroke-linecap: round; stroke-linejoin: round } .curves polyline { stroke-width: 2.5 }
"""


def write_report(
    path: Path,
    title: str,
    note: str,
    result: Evaluation,
    curves: Mapping[str, Sequence[float]] | None = None,
    doubts: Doubts | None = None,
) -> None:
    figures = "".join(
        f"<div><b>{value:.2%}</b>{name.replace('_', ' ')}<small>{MEANINGS.get(name, '')}</small></div>"
        for name, value in result.metrics.items()
    )
    if result.seen_in_training:
        note += f" {result.seen_in_training:,} of them are training data, so these figures are too good."
    if result.skipped:
        note += (
            f" {len(result.skipped):,} could not be scored, and {result.unscored.total():,} of those count as wrong."
        )
    suspects = doubts.suspects if doubts else []
    drawing = _Drawing([*result.examples, *(mistake.item for mistake in [*result.mistakes, *suspects])])
    page = f"""<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title><style>{STYLE}</style>
<h1>{escape(title)}</h1><p>{escape(note)}</p><div class="figures">{figures}</div>{_curves(curves or {})}
<div class="row columns"><div>{_matrix(result)}</div><div>{_classes(result)}</div></div>
<h2>Worst mistakes</h2><p>Each has its label \N{RIGHTWARDS ARROW} the prediction, with its probability. The surest come
first, and among them are often wrong labels. {drawing.legend}</p>
{_mistakes(result.mistakes, drawing) or "None."}{_doubts(doubts, drawing) if doubts else ""}
<h2>Labelled samples</h2><p>A few of each class, as the model sees them. {drawing.legend}</p>
{_examples(result.examples, drawing)}</html>
"""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8", errors="replace")


class _Drawing:
    """Draws the samples of one report. Its signals share a scale."""

    def __init__(self, items: list[Item]) -> None:
        signals = [item.value for item in items if item.value.ndim == 2]
        self._scale, self.legend = None, ""
        if signals:
            self._scale, self.legend = plots.scale_of(signals), "All signals are drawn on one scale."
        if signals and (channels := len(signals[0])) > 1:
            colours = enumerate(plots.LINE_COLOURS[:channels])
            keys = ", ".join(f'<b style="color: {colour}">{channel}</b>' for channel, colour in colours)
            self.legend += f" Of their {channels} channels, the lines show {keys}."

    def of(self, item: Item, height: int) -> str:
        if self._scale:
            return plots.signal(item.value, self._scale)
        stream = io.BytesIO()
        picture(item.value, height).save(stream, "PNG")
        return f'<img alt="" src="data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}">'


def _curves(curves: Mapping[str, Sequence[float]]) -> str:
    """A run that an earlier release began knows the epochs of its later points only."""
    charts = "".join(
        plots.curve(name, epochs, values[-len(epochs) :])
        for name, values in curves.items()
        if (epochs := curves.get(name + AT_EPOCHS))
    )
    return charts and (
        "<h2>Training curves</h2><p>An epoch is one pass over the training data. Loss should fall, and accuracy rise "
        "and level off. If validation accuracy falls while training accuracy rises, the model is learning its "
        f'samples by heart.</p><div class="row curves">{charts}</div>'
    )


def _examples(examples: list[Item], drawing: _Drawing) -> str:
    classes = groupby(sorted(examples, key=lambda item: str(item.label)), lambda item: str(item.label))
    return "".join(
        f'<h3>{escape(label)}</h3><div class="row">{"".join(drawing.of(item, 77) for item in items)}</div>'
        for label, items in classes
    )


def _mistakes(mistakes: list[Mistake], drawing: _Drawing) -> str:
    figures = "".join(
        f"<figure>{drawing.of(item, 120)}<figcaption>"
        f"{escape(str(item.label))} \N{RIGHTWARDS ARROW} {escape(predicted)}, {confidence:.0%}"
        f"<br><small>{escape(_place(item))}</small></figcaption></figure>"
        for confidence, _, predicted, item in sorted(mistakes, reverse=True)
    )
    return figures and f'<div class="mistakes">{figures}</div>'


def _doubts(doubts: Doubts, drawing: _Drawing) -> str:
    def listed(sets: list[list[Item]]) -> str:
        lines = ("<br>".join(f"{escape(_place(item))} ({escape(str(item.label))})" for item in same) for same in sets)
        entries = "".join(f"<li>{line}</li>" for line in lines)
        return entries and f'<ol class="paths">{entries}</ol>'

    suspects = _mistakes(doubts.suspects, drawing)
    sections = [
        ("Contradictions", "Samples that look the same, with different labels.", listed(doubts.contradictions)),
        ("Duplicates", "Samples that look the same.", listed(doubts.duplicates)),
        ("Likeliest wrong labels", "As judged by a model that never saw the sample.", suspects),
    ]
    return "".join(f"<h2>{title}</h2><p>{meaning}</p>{body}" for title, meaning, body in sections if body)


def _place(item: Item) -> str:
    return f"{item.id} from step {item.span.start}" if item.span and item.span.start else item.id


def _matrix(result: Evaluation) -> str:
    recall = result.recall
    labels = sorted(recall.keys() | result.precision.keys(), key=lambda label: recall.get(label, 1))
    shown = sorted(labels[:MATRIX_CLASSES])

    def cell(label: str, predicted: str) -> str:
        count = result.confusion[label, predicted]
        shade = 0.7 * (count / (result.totals[label] or 1)) ** 0.5
        colour = "59 130 246" if label == predicted else "239 68 68"
        return f'<td style="background: rgb({colour} / {shade:.2f})">{count or ""}</td>'

    head = "".join(f'<th class="{"long" * (len(label) > 2)}"><span>{escape(label)}</span></th>' for label in shown)
    rows = "".join(f"<tr><th>{escape(label)}</th>{''.join(cell(label, p) for p in shown)}</tr>" for label in shown)
    cut = f" Only the {MATRIX_CLASSES} classes of lowest recall are shown." if len(labels) > len(shown) else ""
    # The table's width in ems lets its letters shrink until it fits a phone.
    names = min(10, 0.7 * max(map(len, shown)))
    ems = names + 2 + len(shown) * max(2.2, 0.7 + 0.65 * len(str(max(result.confusion.values()))))
    return (
        "<h2>Confusion matrix</h2><p>A row is a label, and a column is what was predicted for it. Blue counts are "
        f'right, and red ones wrong.{cut}</p><div class="matrix" style="--ems: {ems:.1f}; --names: {names:.1f}em">'
        f"<table><thead><tr><td></td>{head}</tr></thead>{rows}</table></div>"
    )


def _classes(result: Evaluation) -> str:
    precision = {label: f"{value:.1%}" for label, value in result.precision.items()}
    rows = "".join(
        f"<tr><th>{escape(label)}</th><td>{precision.get(label, '-')}</td><td>{recall:.1%}</td>"
        f"<td>{result.sizes[label]:,}</td></tr>"
        for label, recall in result.recall.items()
    )
    return (
        "<h2>Precision and recall</h2><p>Precision is how often a class is right when it is predicted. Recall is how "
        "much of the class is found.</p><table><thead><tr><th>class</th><th>precision</th><th>recall</th>"
        f"<th>samples</th></tr></thead>{rows}</table>"
    )

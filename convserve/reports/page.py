"""An evaluation as one HTML page that needs no other file and runs no script."""

import base64
import io
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

from convserve.items import Item
from convserve.reports.evaluation import Doubts, Evaluation, Mistake
from convserve.reports.pictures import picture

MATRIX_CLASSES = 40
STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 1080px; margin: 2rem auto; padding: 0 1rem }
h2 { margin: 2rem 0 .6rem; font-size: 1.15rem }
.row { display: flex; flex-wrap: wrap; gap: .7rem; align-items: flex-start }
.columns { gap: 0 3rem } .columns > div { max-width: 100%; overflow-x: auto }
.figure { border: 1px solid #8884; border-radius: 8px; padding: .5rem 1rem }
.figure b { display: block; font-size: 1.5rem }
figure { margin: 0; font-size: .8rem } figcaption { width: 0; min-width: 100%; overflow-wrap: anywhere }
.paths { overflow-wrap: anywhere; max-height: 30rem; overflow-y: auto } li { margin-bottom: .4rem }
small { opacity: .7 } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: .2rem .55rem; text-align: right } tr + tr { border-top: 1px solid #8883 }
thead .long { writing-mode: vertical-rl; rotate: 180deg; text-align: left }
svg { max-width: 100% } svg text { font-size: 11px; fill: currentColor }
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
        f'<div class="figure"><b>{value:.2%}</b>{name.replace("_", " ")}</div>'
        for name, value in result.metrics.items()
    )
    if result.seen_in_training:
        note += f" {result.seen_in_training:,} of them are training data, so these figures are too good."
    if result.skipped:
        note += (
            f" {len(result.skipped):,} could not be scored, and {result.unscored.total():,} of those count as wrong."
        )
    charts = "".join(_chart(name, values) for name, values in (curves or {}).items() if values)
    examples = "".join(
        _figure(item, str(item.label)) for item in sorted(result.examples, key=lambda item: str(item.label))
    )
    page = f"""<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title><style>{STYLE}</style>
<h1>{escape(title)}</h1><p>{escape(note)}</p><div class="row">{figures}</div>
{charts and f'<h2>Training curves</h2><div class="row">{charts}</div>'}
<div class="row columns"><div><h2>Confusion matrix</h2>{_matrix(result)}</div>
<div><h2>Precision and recall</h2>{_classes(result)}</div></div>
<h2>Worst mistakes <small>label \N{RIGHTWARDS ARROW} prediction, most confident first</small></h2>
<div class="row">{_mistakes(result.mistakes) or "None."}</div>{_doubts(doubts) if doubts else ""}
<h2>Labelled samples <small>as the model sees them</small></h2><div class="row">{examples}</div></html>
"""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8", errors="replace")


def _mistakes(mistakes: list[Mistake]) -> str:
    return "".join(
        _figure(item, f"{item.label} \N{RIGHTWARDS ARROW} {predicted}, {confidence:.0%}", _place(item))
        for confidence, _, predicted, item in sorted(mistakes, reverse=True)
    )


def _doubts(doubts: Doubts) -> str:
    def listed(sets: list[list[Item]]) -> str:
        lines = ("<br>".join(f"{escape(_place(item))} ({escape(str(item.label))})" for item in same) for same in sets)
        return "".join(f"<li>{line}</li>" for line in lines)

    sections = [
        ("Contradictions", "samples that look the same, with different labels", "ol", listed(doubts.contradictions)),
        ("Duplicates", "samples that look the same", "ol", listed(doubts.duplicates)),
        ("Likeliest wrong labels", "as judged by a head that never saw the sample", "div", _mistakes(doubts.suspects)),
    ]
    return "".join(
        f'<h2>{title} <small>{meaning}</small></h2><{tag} class="{"row" if tag == "div" else "paths"}">{body}</{tag}>'
        for title, meaning, tag, body in sections
        if body
    )


def _place(item: Item) -> str:
    return f"{item.id} from step {item.span.start}" if item.span and item.span.start else item.id


def _figure(item: Item, caption: str, detail: str = "") -> str:
    stream = io.BytesIO()
    picture(item.value, 120 if detail else 77).save(stream, "PNG")
    source = base64.b64encode(stream.getvalue()).decode()
    return (
        f'<figure><img alt="" src="data:image/png;base64,{source}">'
        f"<figcaption>{escape(caption)}<br><small>{escape(detail)}</small></figcaption></figure>"
    )


def _chart(name: str, values: Sequence[float]) -> str:
    low, high = min(values), max(values)
    points = " ".join(
        f"{50 + 290 * index / max(1, len(values) - 1):.1f},{150 - 120 * (value - low) / ((high - low) or 1):.1f}"
        for index, value in enumerate(values)
    )
    return (
        f'<svg width="335" viewBox="0 0 350 175" role="img" aria-label="{escape(name)}">'
        f'<text x="50" y="16">{escape(name.replace("_", " "))}</text>'
        '<path d="M50 26V150H340" fill="none" stroke="#8888"/>'
        f'<g text-anchor="end"><text x="45" y="34">{high:.3f}</text><text x="45" y="153">{low:.3f}</text>'
        f'<text x="340" y="166">end</text></g><text x="50" y="166">start</text>'
        f'<polyline points="{points}" fill="none" stroke="#3b82f6" stroke-width="2" stroke-linecap="round"/></svg>'
    )


def _matrix(result: Evaluation) -> str:
    recall = result.recall
    labels = sorted(recall.keys() | result.precision.keys(), key=lambda label: recall.get(label, 1))
    shown = sorted(labels[:MATRIX_CLASSES])

    def cell(label: str, predicted: str) -> str:
        count = result.confusion[label, predicted]
        shade = 0.7 * (count / (result.totals[label] or 1)) ** 0.5
        colour = "59 130 246" if label == predicted else "239 68 68"
        return f'<td style="background: rgb({colour} / {shade:.2f})">{count or ""}</td>'

    head = "".join(f'<th class="{"long" * (len(label) > 4)}">{escape(label)}</th>' for label in shown)
    rows = "".join(f"<tr><th>{escape(label)}</th>{''.join(cell(label, p) for p in shown)}</tr>" for label in shown)
    cut = f" Only the {MATRIX_CLASSES} classes of lowest recall." if len(labels) > len(shown) else ""
    legend = f"<small>Rows are labels, columns are predictions.{cut}</small>"
    return f"<table><thead><tr><td></td>{head}</tr></thead>{rows}</table>{legend}"


def _classes(result: Evaluation) -> str:
    precision = {label: f"{value:.1%}" for label, value in result.precision.items()}
    rows = "".join(
        f"<tr><th>{escape(label)}</th><td>{precision.get(label, '-')}</td><td>{recall:.1%}</td>"
        f"<td>{result.sizes[label]:,}</td></tr>"
        for label, recall in result.recall.items()
    )
    return f"<table><tr><th>class</th><th>precision</th><th>recall</th><th>samples</th></tr>{rows}</table>"

"""The layout of a table that there is no model for yet. What is ambiguous is asked, not guessed."""

import re

import numpy as np

from convserve.errors import InputError, LayoutError, shorten, some
from convserve.reading.options import ReadOptions
from convserve.reading.tables.cells import UNDECODABLE, is_missing, is_number, numbers, text
from convserve.reading.tables.clock import UNIX_TIME
from convserve.reading.tables.layout import Layout, assign_roles, guess_label, holds_text, listing, split_into_channels
from convserve.reading.tables.table import Table, not_utf8
from convserve.store.contract import Column, Columns, RowMeaning

WIDE = 16  # this many columns are more likely the steps of one signal than a sensor's channels


def infer_layout(table: Table, options: ReadOptions, needs_label: bool, source: str) -> Layout:
    if 0 < len(table.head.faults) == len(table.head.lines):  # With no whole row, any word on columns would mislead.
        raise table.head.faults[0]
    try:
        layout = assign_roles(table, options, needs_label)
        if needs_label and layout.label is None:
            layout.set_label(guess_label(table, layout, options, source))
    except InputError as error:
        raise LayoutError(str(error)) from None
    if not (options.flags.channels or options.trusts_columns):
        _check_features(table, layout)
    elif options.trusts_columns:
        layout.features = [column for column in layout.features if not holds_text(table, column)]
    layout.rows = options.flags.rows or _rows(table, layout, options, needs_label)
    if layout.rows == "samples" and not (options.flags.channels or options.trusts_columns):
        _check_one_axis(table, layout)
        split_into_channels(table, layout)
    plain = not (table.names or layout.ids or options.flags.channels) and layout.time is layout.group is None
    is_plain = plain and layout.label in (None, 0, table.width - 1)
    layout.open_ended = is_plain and layout.rows == "samples" and not layout.label
    if (options.flags.label or not is_plain) and layout.rows != "channels":
        layout.columns = _stored(table, layout)
    return layout


def _check_features(table: Table, layout: Layout) -> None:
    if table.names:
        layout.features = [c for c in layout.features if not all(map(is_missing, table.head.cells[:, c]))]
    if not any(map(is_number, table.head.cells[:, layout.features].flat)):
        raise InputError(f"No column holds numbers. {listing(table)}")
    values = numbers(table.head.cells[:, layout.features], table.decimal_comma)
    remedy = "Say what it is with --label, --id or --time, or list the columns to learn from with --channels."
    for index in np.flatnonzero(np.isnan(values).mean(axis=0) >= 0.5):
        if holds_text(table, column := layout.features[index]):
            example = next(cell for cell in table.head.cells[:, column] if not is_missing(cell))
            raise LayoutError(f"{_sentence(table.column(column))} holds text, such as {shorten(example)}. {remedy}")
    if len(values) < 8 or len(layout.features) < 2:
        return
    with np.errstate(invalid="ignore"):
        steps = np.diff(values, axis=0)
    rises, falls = (steps > 0).sum(axis=0), (steps < 0).sum(axis=0)
    # An id never falls. A clock falls only where a new recording begins.
    climbing = np.flatnonzero(((falls == 0) & (rises >= 3)) | (rises > 0.85 * len(steps)))
    # A battery falls too, but only a clock does so at every step, or from a number as large as Unix time.
    falling = np.flatnonzero((rises == 0) & (falls >= 3) & ((falls == len(steps)) | (values[0] > UNIX_TIME)))
    for counting, way in ((climbing, "upwards"), (falling, "downwards")):
        if 0 < len(counting) <= min(3, len(layout.features) - 1):
            column = layout.features[counting[0]]
            raise LayoutError(f"{_sentence(table.column(column))} counts {way}, like an id or a time. {remedy}")


def _check_one_axis(table: Table, layout: Layout) -> None:
    """A few named columns beside many wavelengths or numbered steps describe the sample, and are no points of it."""
    names = {column: table.names[column] for column in layout.features} if table.names else {}
    others = [name for name in names.values() if not (is_number(name) or re.search(r"\d", name))]
    if others and len(names) - len(others) >= max(8, 3 * len(others)):
        raise LayoutError(
            f"{some(others)} {'is' if len(others) == 1 else 'are'} named unlike the numbered columns, and would "
            "become points of the signal. Set them aside with --id, or list the columns with --channels."
        )


def _rows(table: Table, layout: Layout, options: ReadOptions, labelled_by_column: bool) -> RowMeaning:
    height, width = len(table.head.cells), len(layout.features)
    if options.windowed or table.files or table.rate:
        return "steps"
    if height == 1:
        return "samples"
    timed = layout.time is not None
    numbered = _numbered_like_steps(table, layout)
    if not labelled_by_column:
        if timed or (width <= height and width < 4 * WIDE and not numbered):
            return "steps"
    elif (width < WIDE and not numbered) or _named_like_channels(table, layout):
        repeats = any(_mean_run(table, column) >= 4 for column in [layout.label, *layout.ids])
        return "steps" if repeats or timed else "samples"
    else:
        recordings = not numbered and any(_mean_run(table, column) >= 4 for column in layout.ids)
        if not (timed or recordings) or _mean_run(table, layout.label) < 4:
            return "samples"
    raise LayoutError(
        f"With {height} rows of {width} numbers, a row could be a whole sample or one time step. "
        "Say which with --rows samples, --rows steps or --rows channels."
    )


def _numbered_like_steps(table: Table, layout: Layout) -> bool:
    if len(layout.features) < 8 or not table.names:
        return len(layout.features) >= 8 and layout.time is None and not layout.ids and layout.label == 0
    are_wavelengths = all(is_number(table.names[c]) for c in layout.features)
    return are_wavelengths or all(
        re.fullmatch(r"(?i)(t|v|[xyz]|f|step|value)?[ _]?\d+", table.names[c]) for c in layout.features
    )


def _named_like_channels(table: Table, layout: Layout) -> bool:
    pattern = re.compile(r"(?i)(ch(an(nel)?)?|e[emc]g|sensor|electrode)[ _]?\d+")
    return bool(table.names) and all(pattern.fullmatch((table.names or [])[c]) for c in layout.features)


def _mean_run(table: Table, column: int | None) -> float:
    values = np.array([text(cell) for cell in table.head.cells[:, column] if cell is not None] or [""])
    return len(values) / (1 + int((values[1:] != values[:-1]).sum()))


def _stored(table: Table, layout: Layout) -> Columns:
    def name(index: int) -> Column:
        return table.names[index] if table.names else index

    if table.is_text and (unreadable := [c for c in layout.features if UNDECODABLE in str(name(c))]):
        raise LayoutError(str(not_utf8(f"The name of {table.column(unreadable[0])}")))
    if len(set(map(name, layout.features))) < len(layout.features):
        raise LayoutError(f"Two columns have the same name. Rename one. {listing(table)}")
    return Columns(
        rows=layout.rows,
        features=tuple(map(name, layout.features)),
        label=None if layout.label is None else name(layout.label),
        ids=tuple(map(name, layout.ids)),
        time=None if layout.time is None else name(layout.time),
        width=None if table.names else table.width,
        files=table.files,
    )


def _sentence(words: str) -> str:
    return words[0].upper() + words[1:]

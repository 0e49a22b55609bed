"""The layout of a table that is given to a trained model. Named columns bind by name."""

import math

from convserve.bundle.contract import Columns, ImageContract, Rows
from convserve.errors import InputError
from convserve.inputs.raw import ColumnFlags, Reading
from convserve.inputs.tables.cells import text
from convserve.inputs.tables.roles import Layout, assign_roles, guess_label, holds_labels, holds_text, listing
from convserve.inputs.tables.table import Table


def bind_layout(table: Table, reading: Reading, needs_label: bool, source: str) -> Layout:
    stored = reading.columns
    if stored and stored.width == table.width and not table.names and reading.flags == ColumnFlags():
        return _as_stored(stored)
    layout = assign_roles(table, reading, needs_label)
    by_name = bool(reading.flags.channels or (table.names and stored and stored.width is None))
    if layout.label is None:
        if needs_label:
            layout.set_label(guess_label(table, layout, reading, source))
        elif not by_name and (column := _spare_label(table, layout, reading)) is not None:
            layout.set_label(column)
    if not layout.features:
        raise InputError(f"No column is left for the signal. {listing(table)}")
    if not by_name and not table.ordered and len(layout.features) > 1:
        takes = f"It takes {reading.contract.describe()}. " if reading.contract else ""
        raise InputError(
            f"The model was trained without column names, so it cannot bind keys. {listing(table)} {takes}"
            'Send a JSON array, bare or under "data".'
        )
    layout.rows = reading.flags.rows or (stored.rows if stored and by_name else _rows(table, layout, reading))
    layout.open_ended = not (table.names or by_name or layout.label) and layout.rows == "samples"
    return layout


def _as_stored(stored: Columns) -> Layout:
    return Layout(
        stored.rows,
        features=list(map(int, stored.features)),
        label=None if stored.label is None else int(stored.label),
        ids=list(map(int, stored.ids)),
        time=None if stored.time is None else int(stored.time),
    )


def _rows(table: Table, layout: Layout, reading: Reading) -> Rows:
    contract, width = reading.contract, len(layout.features)
    if contract is None:
        return reading.columns.rows if reading.columns else "samples"
    if isinstance(contract, ImageContract):
        return "samples" if width == math.prod(contract.shape) else "steps"
    channels = contract.shape[0]
    if width == channels:
        return "steps"
    if channels == 1:
        return "samples" if contract.takes_length(width) or len(table.head.cells) < contract.shape[1] else "steps"
    return "channels" if len(table.head.cells) == channels else "steps"


def _spare_label(table: Table, layout: Layout, reading: Reading) -> int | None:
    """A first or last column that holds nothing but the model's labels, as a labelled file has."""
    contract, width = reading.contract, len(layout.features)
    if contract is None or width < 2:
        return None
    ends = [end for end in (layout.features[0], layout.features[-1]) if holds_labels(table, end, reading.labels)]
    one_too_many = width - 1 in (contract.shape[0], math.prod(contract.shape))
    for end in ends:
        # Numbers need more evidence than words: a signal one step too long may well begin with 0 or 1.
        varied = len(set(map(text, table.head.cells[:, end]))) > 1
        if holds_text(table, end) or (len(ends) == 1 and len(table.head.cells) > 1 and one_too_many):
            return end
        if end == 0 and varied and getattr(contract, "variable_length", None) and contract.shape[0] == 1:
            return end
    return None

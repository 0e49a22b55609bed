"""The layout of a table that is given to a trained model. Named columns bind by name."""

import math
from collections.abc import Sequence

from convserve.errors import InputError
from convserve.inputs.raw import Reading
from convserve.inputs.tables.roles import Layout, assign_roles, guess_label, holds_labels, holds_text, listing, varies
from convserve.inputs.tables.table import Table
from convserve.store.contract import Column, Columns, ImageContract, Rows


def bind_layout(table: Table, reading: Reading, needs_label: bool, source: str) -> Layout:
    stored = reading.columns
    if (
        stored
        and stored.width
        and not table.names
        and (as_trained := _by_position(table, stored, reading, needs_label))
    ):
        return as_trained
    layout = assign_roles(table, reading, needs_label)
    by_name = bool(reading.flags.channels or (table.names and stored and stored.width is None))
    shape = reading.contract.shape if reading.contract else (0,)
    if not by_name and len(layout.features) not in (shape[0], math.prod(shape)):
        layout.features = [column for column in layout.features if column not in layout.kept]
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
    layout.open_ended = not (table.names or by_name or layout.label or any(layout.kept)) and layout.rows == "samples"
    return layout


def _by_position(table: Table, stored: Columns, reading: Reading, needs_label: bool) -> Layout | None:
    """For a headerless table laid out as the training table was, with or without its label column."""
    label = None if stored.label is None else int(stored.label)
    lacks_label = label is not None and not needs_label and table.width + 1 == stored.width
    if table.width != stored.width and not lacks_label:
        return None
    # A lone signal that is one step too long must not lose that step as a label.
    if not (needs_label or lacks_label or label is None or len(table.head.cells) > 1 or holds_text(table, label)):
        return None

    def placed(columns: Sequence[Column | None]) -> list[int]:
        found = [int(column) for column in columns if column is not None]
        return [column - (lacks_label and column > (label or 0)) for column in found]

    flags, given = reading.flags, assign_roles(table, reading, needs_label)
    layout = Layout(
        flags.rows or stored.rows,
        features=given.features if flags.channels else placed(stored.features),
        label=given.label if flags.label or lacks_label else label,
        ids=given.ids or placed(stored.ids),
        time=given.time if flags.time else next(iter(placed([stored.time])), None),
        group=given.group,
        kept=given.kept,
    )
    if set(layout.features) & layout.roles():
        return None  # the flags describe another layout
    layout.open_ended = layout.rows == "samples" and layout.features[-1] == table.width - 1 and not flags.channels
    return layout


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
    ends = [end for end in ends if varies(table, end)] or ends
    one_too_many = width - 1 in (contract.shape[0], math.prod(contract.shape))
    for end in ends:
        # Numbers need more evidence than words: a signal one step too long may well begin with 0 or 1.
        if holds_text(table, end) or (len(ends) == 1 and len(table.head.cells) > 1 and one_too_many):
            return end
        if end == 0 and varies(table, end) and getattr(contract, "variable_length", None) and contract.shape[0] == 1:
            return end
    return None

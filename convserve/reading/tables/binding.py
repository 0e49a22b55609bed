"""The layout of a table for a model that exists: which columns are those that it was trained on."""

import math
from collections.abc import Sequence

import numpy as np

from convserve.errors import InputError
from convserve.reading.options import ReadOptions
from convserve.reading.tables.cells import numbers
from convserve.reading.tables.layout import (
    Layout,
    assign_roles,
    guess_label,
    holds_labels,
    holds_text,
    listing,
    split_into_channels,
    varies,
)
from convserve.reading.tables.names import (
    NUMBERED,
)
from convserve.reading.tables.table import Table
from convserve.store.contract import Column, Columns, ImageContract, RowMeaning

RISING_ROWS = 8  # Fewer values may rise by chance.


def bind_layout(table: Table, options: ReadOptions, needs_label: bool, source: str) -> Layout:
    stored = options.columns
    if (
        stored
        and stored.width
        and not table.names
        and (as_trained := _by_position(table, stored, options, needs_label))
    ):
        return as_trained
    layout = assign_roles(table, options, needs_label)
    by_name = bool(options.flags.channels or (table.names and stored and stored.width is None))
    shape = options.contract.shape if options.contract else (0,)
    if not by_name and len(layout.features) not in (shape[0], math.prod(shape)):
        layout.features = [column for column in layout.features if column not in layout.kept]
    if layout.label is None:
        if needs_label:
            layout.set_label(guess_label(table, layout, options, source))
        elif not by_name and (column := _spare_label(table, layout, options)) is not None:
            layout.set_label(column)
    if not layout.features:
        raise InputError(f"No column is left for the signal. {listing(table)}")
    if not by_name and not table.ordered and len(layout.features) > 1:
        takes = f"It takes {options.contract.describe()}. " if options.contract else ""
        raise InputError(
            f"The model was trained without column names, so it cannot bind keys. {listing(table)} {takes}"
            'Send a JSON array, bare or under "data".'
        )
    if not by_name:
        layout.features = _in_numbered_order(table, layout.features)
        _check_first_feature(table, layout)
    layout.rows = options.flags.rows or (stored.rows if stored and by_name else _rows(table, layout, options))
    layout.open_ended = not (table.names or by_name or layout.label or any(layout.kept)) and layout.rows == "samples"
    if layout.rows == "samples" and shape[0] != 1 and len(shape) != 3 and not options.flags.channels:
        split_into_channels(table, layout)
    return layout


def _in_numbered_order(table: Table, features: list[int]) -> list[int]:
    """Names such as pixel0 to pixel783 say where each column belongs, in whatever order they come."""
    matches = [NUMBERED.fullmatch(table.names[column]) for column in features] if table.names else []
    by_number = {int(match[2]): column for match, column in zip(matches, features, strict=False) if match}
    if len(by_number) != len(features) or len({match[1].casefold() for match in matches if match}) != 1:
        return features
    is_a_run = min(by_number) <= 1 and max(by_number) - min(by_number) + 1 == len(features)
    return [by_number[index] for index in sorted(by_number)] if is_a_run else features


def _check_first_feature(table: Table, layout: Layout) -> None:
    """Without a header, an index or a clock could pass for the first value of each row."""
    if table.names or len(layout.features) < 2 or len(table.head.cells) < RISING_ROWS:
        return
    with np.errstate(invalid="ignore"):
        steps = np.diff(numbers(table.head.cells[:200, layout.features[:2]], table.decimal_comma), axis=0)
        is_alone_in_rising = (steps[:, 0] > 0).all() and (steps[:, 1] <= 0).any()
        is_even = np.ptp(steps[:, 0]) <= 0.01 * steps[0, 0]
    if is_alone_in_rising and (is_even or len(steps) >= 100):
        raise InputError(
            f"The table has no header, and its {table.column(layout.features[0])} only counts upwards, like an id or "
            "a time. Add a header, or say what it is with --id, --time or --channels."
        )


def _by_position(table: Table, stored: Columns, options: ReadOptions, needs_label: bool) -> Layout | None:
    """Bind a headerless table that is laid out as the training table was, with or without its label column."""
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

    flags, given = options.flags, assign_roles(table, options, needs_label)
    layout = Layout(
        flags.rows or stored.rows,
        features=given.features if flags.channels else placed(stored.features),
        label=given.label if flags.label or lacks_label else label,
        ids=given.ids or placed(stored.ids),
        time=given.time if flags.time else next(iter(placed([stored.time])), None),
        date=given.date,
        group=given.group,
        group_name=given.group_name,
        kept=given.kept,
    )
    if set(layout.features) & layout.roles():
        return None  # the flags describe another layout
    layout.open_ended = layout.rows == "samples" and layout.features[-1] == table.width - 1 and not flags.channels
    return layout


def _rows(table: Table, layout: Layout, options: ReadOptions) -> RowMeaning:
    contract, width = options.contract, len(layout.features)
    if table.rate or table.files:
        return "steps"
    if contract is None:
        return options.columns.rows if options.columns else "samples"
    if isinstance(contract, ImageContract):
        return "samples" if width == math.prod(contract.shape) else "steps"
    channels = contract.shape[0]
    if width == channels:
        return "steps"
    if channels == 1:
        return "samples" if width in contract.lengths or len(table.head.cells) < contract.shape[1] else "steps"
    return "channels" if len(table.head.cells) == channels else "steps"


def _spare_label(table: Table, layout: Layout, options: ReadOptions) -> int | None:
    """Find a first or last column that holds nothing but the model's labels, as a labelled file has."""
    contract, width = options.contract, len(layout.features)
    if contract is None or width < 2:
        return None
    ends = [end for end in (layout.features[0], layout.features[-1]) if holds_labels(table, end, options.labels)]
    ends = [end for end in ends if varies(table, end)] or ends
    one_too_many = width - 1 in (contract.shape[0], math.prod(contract.shape))
    for end in ends:
        # Numbers need more evidence than words: a signal one step too long may well begin with 0 or 1.
        if holds_text(table, end) or (len(ends) == 1 and len(table.head.cells) > 1 and one_too_many):
            return end
        if end == 0 and varies(table, end) and getattr(contract, "variable_length", None) and contract.shape[0] == 1:
            return end
    return None

"""JSON objects as tables: a list of rows, or a list per column."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from convserve.errors import InputError, shorten
from convserve.reading.tables.names import key
from convserve.reading.tables.table import Row, Table

MAX_KEYS = 100_000


def table_of_rows(rows: Iterable[tuple[int, Any]], row_word: str = "item") -> Table:
    """The rows are numbered objects or numbered lists. A row that could not be parsed is an InputError."""
    rows = iter(rows)
    head = list(islice(rows, 100))
    objects = [row for _, row in head if isinstance(row, dict)]
    names = list(objects[0]) if objects else []
    seen = set(map(key, names))
    for name in dict.fromkeys(chain.from_iterable(objects)):
        if key(name) not in seen:
            seen.add(key(name))
            names.append(name)
    if len(names) > MAX_KEYS:
        raise InputError(f"The objects have more than {MAX_KEYS:,} different keys. Send an array instead.")
    table = Table.of_rows(names or None, _cells(chain(head, rows), names, row_word))
    table.ordered, table.row_word = not names, row_word
    return table


def table_of_object(columns: dict[str, Any]) -> Table:
    """It may be {"x": [...], "y": [...]}, one row of plain values, or what pandas writes by default or as 'split'."""
    if isinstance(columns.get("columns"), list) and isinstance(columns.get("data"), list):
        names = [str(name) for name in columns["columns"]]
        return _in_order(names, _cells(enumerate(columns["data"]), names, "item"))
    lists = {
        name: [value[index] for index in sorted(value, key=lambda index: (len(index), index))]
        if isinstance(value, dict)
        else value
        for name, value in columns.items()
        if isinstance(value, list) or (isinstance(value, dict) and all(map(str.isdigit, value)))
    }
    lengths = {name: len(value) for name, value in lists.items()}
    longest = max(lengths, key=lengths.__getitem__, default="")
    for name, length in lengths.items():
        if length != lengths[longest]:
            raise InputError(
                f"{shorten(name)} has {length} values and {shorten(longest)} has {lengths[longest]}. "
                "Send lists of equal length."
            )
    if lists:  # plain values beside the lists describe the whole recording, and are no channels
        table = _in_order(list(lists), enumerate(zip(*lists.values(), strict=True)))
    else:
        table = _in_order(list(columns), [(0, list(columns.values()))])
    table.ordered = False
    return table


def table_of_edge_impulse(payload: dict[str, Any]) -> Table:
    """Edge Impulse's data acquisition format names its sensors, and gives the time between rows."""
    sensors, values, interval = payload["sensors"], payload["values"], payload["interval_ms"]
    has_names = isinstance(sensors, list) and all(isinstance(sensor, dict) and "name" in sensor for sensor in sensors)
    if not (
        has_names
        and sensors
        and isinstance(values, list)
        and isinstance(interval, int | float)
        and 1e-6 < interval < 1e12
    ):
        raise InputError('Edge Impulse\'s JSON needs a list of named "sensors", a list of "values" and "interval_ms".')
    names = [str(sensor["name"]) for sensor in sensors]
    table = _in_order(
        names, _cells(enumerate(row if isinstance(row, list) else [row] for row in values), names, "item")
    )
    table.rate = 1000 / interval
    return table


def _in_order(names: list[str], rows: Iterable[Row]) -> Table:
    table = Table.of_rows(names, rows)
    table.row_word = "item"
    return table


def _cells(rows: Iterable[tuple[int, Any]], names: list[str], row_word: str) -> Iterator[Row]:
    for number, row in rows:
        if isinstance(row, dict) and names:
            try:
                yield number, [row[name] for name in names]
            except KeyError:
                by_key = {key(name): value for name, value in row.items()}
                yield number, [row.get(name, by_key.get(key(name))) for name in names]
        elif isinstance(row, InputError) or (isinstance(row, list) and len(names) in (0, len(row))):
            yield number, row
        else:
            yield number, InputError(f"{row_word.title()} {number} is {shorten(row)}, unlike the other rows.")

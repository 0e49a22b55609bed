"""The UEA archive's .ts format has a case per line: channels apart by ':', values by ',', and the label last."""

from collections.abc import Iterator
from typing import IO

import numpy as np

from convserve.errors import InputError
from convserve.items import Item, Signal
from convserve.reading.options import ReadOptions
from convserve.reading.tables.cells import UNDECODABLE, numbers
from convserve.reading.tables.delimited import text_lines
from convserve.reading.tables.table import not_utf8


def read_ts(stream: IO[bytes], item: Item, options: ReadOptions) -> Iterator[Item]:
    settings: dict[str, list[str]] = {}
    for number, line in enumerate(map(str.strip, text_lines(stream)), 1):
        if not line or line[0] in "#%":
            continue
        if line[0] == "@":
            name, *values = line.split()
            settings[name.lower()] = values
            if name.lower() in ("@timestamps", "@targetlabel") and " ".join(values).lower() == "true":
                raise InputError(f".ts files with '{name} true' are not supported. Save the data as CSV.")
            continue
        has_label, *declared = settings.get("@classlabel") or ["false"]
        channels = line.split(":")
        own_label = channels.pop().strip() if has_label.lower() == "true" else None
        cells = [channel.split(",") for channel in channels]
        case = Item(f"{item.id}:{number}", label=item.label or own_label, place=(*item.place, number))
        if own_label is not None and declared and own_label.lower() not in map(str.lower, declared):
            case.label, case.error = (
                item.label,
                InputError(f"Line {number} does not end in a label that @classLabel lists."),
            )
        elif UNDECODABLE in (own_label or ""):
            case.label, case.error = item.label, not_utf8(f"Line {number}")
        elif len(set(map(len, cells))) != 1:
            case.error = InputError(f"The channels on line {number} differ in length.")
        else:
            case.value = Signal(numbers(np.array(cells, object), decimal_comma=False), rate=options.flags.rate)
        yield case

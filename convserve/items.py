"""What travels along the one path: readers make items, and a preprocessor turns their values into samples."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convserve.errors import InputError
from convserve.store.contract import Columns

type Array = NDArray[Any]
type Sample = NDArray[np.float32]
"""A tensor of exactly the model's shape."""


class File(NamedTuple):
    """A file that has not been opened, on a disk, in an object store or in an archive."""

    open: Callable[[], IO[bytes]]
    size: int | None = None
    stamp: object = None  # It changes when the content does.
    path: str = ""  # A member of an archive has none.
    is_remote: bool = False
    labels: "File | None" = None  # An IDX file's labels lie in another file beside it.


type Status = tuple[int, object, str]
"""A file's size, stamp and path. A listing of millions holds these, which cost far less than a `File` each."""


class Signal(NamedTuple):
    """Numbers as [channels, steps], with what their table knew about them."""

    values: Any  # It is an array, or an encoded sound that becomes one.
    times: Array | None = None
    locate: Callable[[int, int], str] | None = None  # It says where a channel's step stood in the table.
    is_row: bool = False
    columns: Columns | None = None  # The layout that was inferred, where there is no model yet.
    first_step: int = 0  # A long recording comes in pieces, and this is where this one begins.
    time_cells: Array | None = None
    kept_cells: tuple[Array, ...] = ()
    rate: float | None = None  # It is in hertz, from the file or from --rate.
    time_step: float | None = None  # It is in the time column's unit, and the same for all pieces.
    is_sound: bool = False


class Batch(NamedTuple):
    """Rows of one shape that travel as one item, which spares each the cost of its own."""

    values: Array
    names: list[str]
    first_index: int
    kept: list[tuple[str, ...]] | None = None


class Span(NamedTuple):
    """A window's first step, the step after its last, and their time cells as they were written."""

    start: int
    end: int
    start_time: str = ""
    end_time: str = ""
    core: "Span | None" = None  # Where windows overlap, these are the two steps between which this one takes over.
    remainder: "Span | None" = None  # The last window has the steps that are left after it.
    follows_gap: bool = False  # The clock paused between the window before and this one.


@dataclass(slots=True)
class Item:
    """One piece of input, or the reason why it cannot be used.

    A reader's item holds an `ImageFile`, a PIL image, an array, a `Signal` or a `Batch`. A preprocessor's holds a
    `Sample`.
    """

    id: str
    value: Any = None
    error: InputError | None = None
    label: str | None = None
    group: str | None = None  # Its cell in the subject or --group column, or else the recording that it was cut from.
    span: Span | None = None
    kept: tuple[str, ...] = ()
    place: tuple[int, ...] = ()  # Its index in each list around it, so that a reply can be nested like its request.

    def __reduce__(self) -> tuple[Any, ...]:
        """A scoring job sends every item to a worker, and this takes a third of the default's time."""
        return Item, (self.id, self.value, self.error, self.label, self.group, self.span, self.kept, self.place)

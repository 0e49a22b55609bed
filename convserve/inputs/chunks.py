"""Records to chunks of tensors. Training gathers the chunks; evaluation and prediction stream them."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

from convserve.cpus import cpu_budget
from convserve.errors import InputError
from convserve.inputs.fitting import fit, working_bytes
from convserve.inputs.raw import Raw, Record
from convserve.items import Sample
from convserve.limits import MIB, MemoryBudget
from convserve.store.contract import ImageContract, SignalContract

CHUNK_RECORDS = 256
WORTH_A_THREAD = MIB  # below this, handing the GIL back and forth costs more than decoding


class Row(NamedTuple):
    id: str
    sample: Sample | InputError
    label: str | None
    start: int | None = None  # a window's first step
    group: str | None = None


def fit_chunks(records: Iterable[Record], contract: ImageContract | SignalContract) -> Iterator[list[Row]]:
    rows = _rows_in_order(records, contract)
    while chunk := list(islice(rows, CHUNK_RECORDS)):
        yield chunk


def _rows_in_order(records: Iterable[Record], contract: ImageContract | SignalContract) -> Iterator[Row]:
    threads, budget = cpu_budget(), MemoryBudget()

    def fit_within_budget(record: Record, raw: Raw, estimate: int) -> list[Row]:
        with budget.hold(estimate):
            return _rows(record, raw, contract)

    waiting: deque[list[Row] | Future[list[Row]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for record in records:
            try:
                raw = record.read()
            except InputError as error:
                waiting.append([Row(record.id, error, record.label)])
            else:
                estimate = working_bytes(raw, contract)
                if estimate < WORTH_A_THREAD:
                    waiting.append(_rows(record, raw, contract))
                else:
                    waiting.append(pool.submit(fit_within_budget, record, raw, estimate))
            while waiting and (isinstance(waiting[0], list) or len(waiting) > 2 * threads):
                yield from _result(waiting.popleft())
        for entry in waiting:
            yield from _result(entry)


def _result(entry: list[Row] | Future[list[Row]]) -> list[Row]:
    return entry if isinstance(entry, list) else entry.result()


def _rows(record: Record, raw: Raw, contract: ImageContract | SignalContract) -> list[Row]:
    try:
        fitted = fit(raw, contract)
    except InputError as error:
        return [Row(record.id, error.with_traceback(None), record.label)]
    if not isinstance(fitted, list):
        return [Row(record.id, fitted, record.label, None, record.group)]
    assert isinstance(contract, SignalContract) and contract.windows
    stride = contract.windows.stride
    return [Row(record.id, window, record.label, index * stride, record.group) for index, window in enumerate(fitted)]

import asyncio
import threading
import time
from types import SimpleNamespace

from convserve.errors import InputError, UnavailableError
from convserve.server.batcher import Batcher, Model


class Doubler(Model):
    """A model that is no bundle. Unless it is quick, its batches wait to be released."""

    def __init__(self, is_quick):
        self.is_quick, self.batches, self.released = is_quick, [], threading.Event()
        self.batch_seconds = 0.001 if is_quick else 1
        self.batch_size = 64 if is_quick else 32

    def prepare(self, payload):
        if payload.number < 0:
            raise InputError("negative")
        return payload.number // 10 + 1

    def run(self, payloads):
        assert self.is_quick or self.released.wait(20)
        self.batches.append([payload.number for payload in payloads])
        return [2 * payload.number for payload in payloads]


def submit(batcher, model, number, abandoned=False, size=1, is_large=False):
    result = asyncio.get_running_loop().create_future()
    payload = SimpleNamespace(number=number, size=size, is_large=is_large, arrived=time.perf_counter())
    payload.is_abandoned = lambda: abandoned
    batcher.submit(model, payload, result.set_result)
    return result


def test_small_payloads_share_a_batch_and_a_bad_or_large_one_leaves_it():
    async def scenario():
        batcher, model = Batcher(10, 30), Doubler(is_quick=True)
        one, bad, large, two = await asyncio.gather(*(submit(batcher, model, number) for number in (1, -1, 500, 2)))
        assert (one, type(bad), large, two) == (2, InputError, 1000, 4)
        assert model.batches == [[1, 2], [500]] and batcher.queued == 0

    asyncio.run(scenario())


def test_a_slow_model_holds_up_no_other_and_skips_clients_that_left():
    async def scenario():
        batcher, slow, quick = Batcher(10, 30), Doubler(is_quick=False), Doubler(is_quick=True)
        first = submit(batcher, slow, 1)
        assert await submit(batcher, quick, 5) == 10
        queued = [submit(batcher, slow, number, abandoned=number == 3) for number in (2, 3, 4)]
        assert not first.done()
        slow.released.set()
        results = await asyncio.gather(first, *queued)
        assert isinstance(results.pop(2), UnavailableError) and results == [2, 4, 8]
        assert slow.batches == [[1], [2, 4]] and batcher.queued == 0

    asyncio.run(scenario())


def test_slow_models_take_neither_the_queue_nor_the_threads_nor_the_bytes_of_another():
    async def scenario():
        batcher, quick = Batcher(100, 30), Doubler(is_quick=True)
        slow = [Doubler(is_quick=False) for _ in range(3)]
        floods = [[submit(batcher, model, 1) for _ in range(150)] for model in slow[:1]]
        floods += [[submit(batcher, model, 1, size=60 << 20, is_large=True) for _ in range(9)] for model in slow[1:]]
        await asyncio.sleep(0.2)
        assert await submit(batcher, quick, 1) == 2
        assert await submit(batcher, quick, 2, size=5 << 20, is_large=True) == 4
        for model in slow:
            model.released.set()
        assert [(await asyncio.gather(*flood)).count(2) for flood in floods] == [100, 3, 2]
        assert batcher.queued == 0

    asyncio.run(scenario())


def test_models_take_turns_and_a_turn_on_the_loop_is_bounded():
    async def scenario():
        batcher, flooded, other = Batcher(100, 30), Doubler(is_quick=True), Doubler(is_quick=True)
        other.batches = flooded.batches
        await asyncio.gather(*[submit(batcher, flooded, 310) for _ in range(5)], submit(batcher, other, 1))
        assert flooded.batches == [[310, 310], [1], [310, 310], [310]]

    asyncio.run(scenario())


def test_queued_work_has_a_deadline():
    async def scenario():
        batcher, slow = Batcher(10, 0.1), Doubler(is_quick=False)
        running = submit(batcher, slow, 1)
        await asyncio.sleep(0.01)
        assert "waited 0.1 s" in str(await submit(batcher, slow, 2))
        slow.released.set()
        assert await running == 2 and slow.batches == [[1]] and batcher.queued == 0

    asyncio.run(scenario())

import asyncio
import threading

from support import SEVEN, WALKING

from convserve.server.inference import InferenceApi
from convserve.server.messages import Request
from convserve.server.models import Models
from convserve.server.registry import Registry
from convserve.server.settings import Settings


def test_a_slow_model_holds_up_no_other_and_skips_clients_that_left(store):
    settings = Settings(store=store, access_log=False)
    models = Models(settings, 1, Registry(store))
    slow, _ = models.load("motion", None), models.load("digits", None)
    engine, release, sizes = slow.predictor.engine, threading.Event(), []
    slow.batch_seconds = 1
    slow.predictor.engine = lambda batch: release.wait(20) and not sizes.append(len(batch)) and engine(batch)

    async def scenario():
        api = InferenceApi(settings, models)

        def call(target, file, abandoned=False):
            status = asyncio.get_running_loop().create_future()
            request = Request(b"POST", target, {}, file.read_bytes(), lambda: abandoned)
            api.handle(request, lambda reply, _: status.set_result(reply.status))
            return status

        first = call(b"/predictions/motion", WALKING)
        assert [await call(b"/predictions/digits", SEVEN), await call(b"/ping", SEVEN)] == [200, 200]
        queued = [call(b"/predictions/motion", WALKING, abandoned) for abandoned in (False, True, False)]
        assert not first.done()
        release.set()
        assert await asyncio.gather(first, *queued) == [200, 200, 503, 200]
        assert sizes == [1, 2] and api.scheduler.queued == 0

    asyncio.run(scenario())

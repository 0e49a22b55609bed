"""An archive as the batcher runs it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter

from convserve.errors import ConvserveError, LimitError, UnavailableError
from convserve.limits import Limits
from convserve.server.archives import ArchiveCall, ArchiveReply
from convserve.server.batcher import GONE, Model, Payload

from .config import ModelSettings
from .crew import Crew
from .inside.service import Reading, Request
from .messages import answer, failure, request_for
from .process import HandlerLostError

Result = ArchiveReply | Exception


@dataclass(eq=False)
class Job(Payload):
    call: ArchiveCall
    is_wanted: bool = True
    size: int = 0
    is_large: bool = False
    arrived: float = field(default_factory=perf_counter)
    started: float = 0

    def __post_init__(self) -> None:
        body = self.call.body
        self.size = len(body) if isinstance(body, bytes) else sum(map(len, body.values()))
        # A stock handler does for a whole batch what its first request asks, so these go alone.
        self.is_large = self.call.explains or b"describe" in self.call.headers

    def is_abandoned(self) -> bool:
        return not self.is_wanted


class ArchiveModel(Model):
    batch_seconds = float("inf")  # It always waits for another process, and so runs in a thread.

    def __init__(
        self,
        settings: ModelSettings,
        crew: Crew,
        limits: Limits,
        observe: Callable[[tuple[str, str], int, list[Reading]], None],
    ) -> None:
        self.settings, self.crew, self._limits, self._observe = settings, crew, limits, observe
        self.key = settings.name, settings.version
        self.batch_size, self.batch_delay = settings.batch_size, settings.max_batch_delay / 1000
        self.unanswered = 0

    def scale(self, least: int, most: int) -> None:
        """As in TorchServe, it grows to the least and shrinks to the most."""
        self.settings.min_workers, self.settings.max_workers = least, most
        self.crew.resize(max(least, min(self.crew.size, most)))
        self.runners = max(1, self.crew.size)

    def prepare(self, job: Job) -> int:
        patience = self.settings.client_timeout_in_mills
        if patience and perf_counter() - job.arrived > patience / 1000:
            raise UnavailableError(f"The request waited longer than the clientTimeoutInMills of {patience}.")
        return 1

    def run(self, jobs: list[Job]) -> list[Result]:
        results: dict[Job, Result] = {}
        requests: dict[Job, Request] = {}
        for job in jobs:
            try:
                requests[job] = request_for(job.call, self._limits)
            except ConvserveError as error:
                results[job] = error
        if requests:
            results |= self._answer(list(requests), requests)
        return [results[job] for job in jobs]

    def _answer(self, jobs: list[Job], requests: dict[Job, Request]) -> dict[Job, Result]:
        """A batch that fails is run again in parts, until only the requests that fail by themselves are left."""
        if not any(job.is_wanted for job in jobs):
            return {job: UnavailableError(GONE) for job in jobs}
        try:
            with self.crew.borrow() as process:
                outcome, readings = process.predict([requests[job] for job in jobs], self.settings.response_timeout)
        except UnavailableError as error:
            return dict.fromkeys(jobs, error)
        except HandlerLostError:
            outcome, parts = (500, "Worker died."), [[job] for job in jobs]  # Halving would lose a process each time.
        else:
            self._observe(self.key, len(jobs), readings)
            parts = [jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :]]
        if isinstance(outcome, list):
            return {job: self._reply(job, *each) for job, each in zip(jobs, outcome, strict=True)}
        if len(jobs) == 1:
            return {jobs[0]: failure(*outcome, self.settings.version, jobs[0].started - jobs[0].arrived)}
        return {job: result for part in parts for job, result in self._answer(part, requests).items()}

    def _reply(self, job: Job, status: int, headers: dict[str, str], body: bytes) -> Result:
        if len(body) > self._limits.max_reply_bytes:
            return LimitError(
                f"The reply takes {len(body):,} bytes and the limit is {self._limits.max_reply_bytes:,}. "
                "Ask for less at a time, or raise CONVSERVE_MAX_REPLY_BYTES."
            )
        return answer(status, headers, body, self.settings.version, job.started - job.arrived)

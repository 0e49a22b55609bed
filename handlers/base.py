"""The steps that both handlers share. Override any of `preprocess`, `inference`, `postprocess` and `explain`."""

import logging
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import orjson
from numpy.typing import NDArray

from convserve.answers import Answers, as_reply, nested
from convserve.auth import API_KEY, check_bearer, key_from
from convserve.engines import can_use_a_gpu
from convserve.errors import ConvserveError, InputError
from convserve.items import Item, Sample
from convserve.limits import Limits
from convserve.predictor import Predictor
from convserve.store.manifest import Bundle

from .envelope import http_headers, payload_of

Payload = bytes | list[bytes]
type Prepared = Sample | InputError | list[Prepared]
"""It is nested as the reply will be. An error stands in the place of a window that failed."""
log = logging.getLogger(__name__)


class Handler:
    kind: ClassVar[str]
    predictor: Predictor

    def initialize(self, context: Any) -> None:
        properties, settings = context.system_properties, context.model_yaml_config.get("handler", {})
        version = str(context.manifest["model"]["modelVersion"])
        bundle = Bundle.open(context.model_name, version, Path(properties["model_dir"]) / "bundle")
        if bundle.manifest.input.kind != self.kind:
            raise ConvserveError(f"{type(self).__name__} cannot serve {bundle}, a {bundle.manifest.input.kind} model.")
        self._key = key_from(API_KEY)
        gpu = properties.get("gpu_id")
        if gpu is None and settings.get("needsGpu"):
            raise ConvserveError(f"{bundle} was archived with --device cuda, but TorchServe has no GPU for it.")
        format = settings.get("format", "auto")
        if not (can_use_a_gpu(bundle, format) or settings.get("needsGpu")):
            gpu = None  # TorchServe hands a GPU to every worker, if it has one
        self.predictor = Predictor(
            bundle,
            device="cpu" if gpu is None else f"cuda:{gpu}",
            format=format,
            threads=1,  # TorchServe scales by workers
            limits=Limits.from_environment(),
        )
        self.predictor.warm_up()
        # TorchServe logs two lines per batch at INFO, and its front end parses each with regular expressions.
        logging.getLogger().setLevel(logging.WARNING)

    def preprocess(self, payload: Payload) -> Prepared:
        """Turn one request's body, or its files, into a sample or a list of them. Raise InputError to refuse it."""
        [outcome] = self.predictor.prepare([self.predictor.read(payload)])
        if isinstance(outcome, InputError):
            raise outcome
        return _nested(outcome)

    def inference(self, samples: list[Sample]) -> NDArray[np.float32]:
        """Return a row of probabilities for each sample of a whole batch."""
        return self.predictor.run(samples).probabilities

    def postprocess(self, prepared: Prepared, probabilities: NDArray[np.float32]) -> Any:
        """Turn one request's rows of probabilities into a reply that can be written as JSON."""
        return as_reply(list(_items(prepared)), iter(Answers(self.predictor.labels, probabilities).rankings()))

    def explain(self, prepared: Prepared) -> Any:
        """Say what drove the answers of one request, through `inference`."""
        items = list(_items(prepared))
        return as_reply(items, iter(self.predictor.explain_items(items, self.inference)))

    def handle(self, data: list[dict[str, Any]], context: Any) -> list[bytes]:
        replies = [b""] * len(data)
        accepted: dict[int, Prepared] = {}
        unprepared: dict[int, list[Item]] = {}
        has_own_preprocess = type(self).preprocess is not Handler.preprocess
        for index, fields in enumerate(data):
            context.set_response_content_type(index, "application/json")
            try:
                headers = context.get_all_request_header(index)
                if self._key:
                    check_bearer(http_headers(headers).get("authorization", "").encode(), self._key)
                payload = payload_of(fields, headers, self.predictor.limits)
                if headers.get("explain") == "True":
                    replies[index] = self._reply(self.explain(self.preprocess(payload)), index, context)
                elif has_own_preprocess:
                    accepted[index] = self.preprocess(payload)
                else:
                    unprepared[index] = self.predictor.read(payload)
            except Exception as error:  # Raising would fail the whole batch.
                replies[index] = _refuse(error, index, context)
        for index, outcome in zip(unprepared, self.predictor.prepare(list(unprepared.values())), strict=True):
            if isinstance(outcome, InputError):
                replies[index] = _refuse(outcome, index, context)
            else:
                accepted[index] = _nested(outcome)
        samples = [[item.value for item in _items(prepared) if not item.error] for prepared in accepted.values()]
        probabilities = self.inference(list(chain(*samples))) if any(samples) else np.empty((0, 0), np.float32)
        start = 0
        for (index, prepared), own in zip(accepted.items(), samples, strict=True):
            try:
                answer = self.postprocess(prepared, probabilities[start : start + len(own)])
                replies[index] = self._reply(answer, index, context)
            except Exception as error:
                replies[index] = _refuse(error, index, context)
            start += len(own)
        return replies

    def _reply(self, answer: Any, index: int, context: Any) -> bytes:
        context.set_response_header(index, "x-model-version", self.predictor.bundle.version)
        return orjson.dumps(answer, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY)


def _nested(items: list[Item]) -> Prepared:
    prepared: Prepared = nested(items, [item.error or item.value for item in items])
    return prepared


def _items(prepared: Prepared, place: tuple[int, ...] = ()) -> Iterator[Item]:
    if isinstance(prepared, list):
        for index, part in enumerate(prepared):
            yield from _items(part, (*place, index))
    elif isinstance(prepared, InputError):
        yield Item("", error=prepared, place=place)
    else:
        yield Item("", prepared, place=place)


def _refuse(error: Exception, index: int, context: Any) -> bytes:
    if not isinstance(error, ConvserveError):
        log.error("A request failed", exc_info=error)
        error = ConvserveError("The handler failed on this request. TorchServe's log has the cause.")
    context.set_response_status(error.status, error.type, index)
    return error.json()

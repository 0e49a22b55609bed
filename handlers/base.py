"""The steps that both handlers share. Override any of `preprocess`, `inference`, `postprocess` and `explain`."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import orjson
from numpy.typing import NDArray

from convserve.auth import API_KEY, check_bearer, key_from
from convserve.errors import ConvserveError
from convserve.explanation import check_count
from convserve.inputs.alike import fit_alike
from convserve.inputs.fitting import samples_in
from convserve.inputs.raw import Fitted
from convserve.items import Sample
from convserve.limits import Limits
from convserve.predictor import Predictor
from convserve.store.manifest import Bundle

from .envelope import http_headers, payload_of

Payload = bytes | list[bytes]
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
        if bundle.manifest.precision == "int8" and not settings.get("needsGpu"):
            gpu = None  # TorchServe hands a GPU to every worker, if it has one
        self.predictor = Predictor(
            bundle,
            device="cpu" if gpu is None else f"cuda:{gpu}",
            format=settings.get("format", "auto"),
            threads=1,  # TorchServe scales by workers
            limits=Limits.from_environment(),
        )
        self.predictor.warm_up()
        # TorchServe logs two lines per batch at INFO, and its front end parses each with regular expressions.
        logging.getLogger().setLevel(logging.WARNING)

    def preprocess(self, payload: Payload) -> Fitted:
        """One request's body, or its files, to a sample or a list of samples. Raise InputError to refuse it."""
        return self.predictor.fit(self.predictor.unpack(payload))

    def inference(self, samples: list[Sample]) -> NDArray[np.float32]:
        """The samples of a whole batch to a row of probabilities each."""
        return self.predictor.probabilities(samples)

    def postprocess(self, fitted: Fitted, probabilities: NDArray[np.float32]) -> Any:
        """One request's rows of probabilities to a reply that can be written as JSON."""
        return self.predictor.reply(fitted, iter(self.predictor.rank(probabilities)))

    def explain(self, fitted: Fitted) -> Any:
        """What drove the answers of one request, through `inference`."""
        samples = samples_in(fitted)
        check_count(len(samples), self.predictor.contract.shape, self.predictor.limits)
        return self.predictor.explanations(fitted, self.inference(samples), self.inference)

    def handle(self, data: list[dict[str, Any]], context: Any) -> list[bytes]:
        replies = [b""] * len(data)
        payloads: dict[int, Payload] = {}
        for index, fields in enumerate(data):
            context.set_response_content_type(index, "application/json")
            try:
                headers = context.get_all_request_header(index)
                if self._key:
                    check_bearer(http_headers(headers).get("authorization", "").encode(), self._key)
                payload = payload_of(fields, headers)
                if headers.get("explain") == "True":
                    replies[index] = self._reply(self.explain(self.preprocess(payload)), index, context)
                else:
                    payloads[index] = payload
            except Exception as error:  # raising would fail the whole batch
                replies[index] = _refuse(error, index, context)
        accepted: dict[int, Fitted] = {}
        for index, outcome in zip(payloads, self._preprocess_all(list(payloads.values())), strict=True):
            if isinstance(outcome, Exception):
                replies[index] = _refuse(outcome, index, context)
            else:
                accepted[index] = outcome
        samples = samples_in(list(accepted.values()))
        probabilities = self.inference(samples) if samples else np.empty((0, 0), np.float32)
        start = 0
        for index, fitted in accepted.items():
            end = start + len(samples_in(fitted))
            try:
                replies[index] = self._reply(self.postprocess(fitted, probabilities[start:end]), index, context)
            except Exception as error:
                replies[index] = _refuse(error, index, context)
            start = end
        return replies

    def _preprocess_all(self, payloads: list[Payload]) -> list[Any]:
        """Each one's samples, or its exception. Unless a subclass has its own step, alike ones are fitted together."""
        if type(self).preprocess is not Handler.preprocess:
            return [_attempt(self.preprocess, payload) for payload in payloads]
        raws = [_attempt(self.predictor.unpack, payload) for payload in payloads]
        return [
            _attempt(self.predictor.fit, raw) if sample is None else sample
            for raw, sample in zip(raws, fit_alike(raws, self.predictor.contract), strict=True)
        ]

    def _reply(self, answer: Any, index: int, context: Any) -> bytes:
        context.set_response_header(index, "x-model-version", self.predictor.bundle.version)
        return orjson.dumps(answer, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY)


def _attempt(step: Callable[[Any], Any], value: Any) -> Any:
    try:
        return value if isinstance(value, Exception) else step(value)
    except Exception as error:
        return error


def _refuse(error: Exception, index: int, context: Any) -> bytes:
    if not isinstance(error, ConvserveError):
        log.error("A request failed", exc_info=error)
        error = ConvserveError("The handler failed on this request. TorchServe's log has the cause.")
    context.set_response_status(error.status, error.type, index)
    return error.json()

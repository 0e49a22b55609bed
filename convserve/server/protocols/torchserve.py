"""TorchServe's inference routes. KServe's differ from them only in how a body is read and a reply is written."""

import re
from collections.abc import Coroutine
from typing import Any

import orjson

from convserve.answers import Answers, as_detailed_reply, as_reply
from convserve.errors import InputError, shorten
from convserve.items import Item
from convserve.predictor import Predictor
from convserve.server.http.app import SMALL_BODY, Request
from convserve.server.http.replies import JSON_OPTIONS, Reply, json_reply
from convserve.server.http.routes import Route
from convserve.server.models import BundleModel, Query
from convserve.server.protocols import Service, archives


class Prediction(Query):
    envelope = ""  # If there is one, the answers are a list under this key.
    has_details = False

    def __init__(self, request: Request, model: BundleModel) -> None:
        self.request, self.model, self.content = request, model, request.body
        self.size, self.arrived, self.started = len(request.body), request.arrived, request.arrived
        self.is_large = self.size > SMALL_BODY or self.explains
        if request.call.options:
            self.obey(request.call.options)

    def obey(self, options: dict[str, list[str]]) -> None:
        self.top_k = _whole_number("top_k", options["top_k"][-1], 1) if "top_k" in options else self.top_k
        self.has_details = "details" in options and _is_true(options["details"][-1])
        self.is_plain = False

    @classmethod
    def submit(cls, service: Service, request: Request) -> Coroutine[Any, Any, None] | None:
        model = service.catalog.choose(request.call.name, request.call.version)
        if not model:
            if request.call.name in service.catalog.registry.archives:
                archives.submit(service, request, cls.explains)
                return None
            return cls._load_and_submit(service, request)
        query = cls(request, model)
        service.batcher.submit(model, query, query.respond)
        return None

    @classmethod
    async def _load_and_submit(cls, service: Service, request: Request) -> None:
        query = cls(request, await service.catalog.find(request.call.name, request.call.version))
        service.batcher.submit(query.model, query, query.respond)

    def is_abandoned(self) -> bool:
        return self.request.client.is_gone()

    def read(self, predictor: Predictor) -> list[Item]:
        return predictor.read(self.content)

    def entries(self, answers: Answers) -> list[Any]:
        return list(answers.each(self.top_k)) if self.has_details else super().entries(answers)

    def write(self, items: list[Item], entries: list[Any]) -> Reply | Exception:
        return self.write_answer((as_detailed_reply if self.has_details else as_reply)(items, iter(entries)))

    def write_answer(self, answer: Any) -> Reply:
        if self.envelope:
            answer = {self.envelope: answer if isinstance(answer, list) else [answer]}
        return Reply(200, orjson.dumps(answer, option=JSON_OPTIONS), self.model.headers)

    def respond(self, result: Reply | Exception) -> None:
        self.request.respond(result, self.model.key, self.started)


class Explanation(Prediction):
    explains = True

    def __init__(self, request: Request, model: BundleModel) -> None:
        super().__init__(request, model)
        if "sample" in request.call.options:
            self.only_sample = _whole_number("sample", request.call.options["sample"][-1], least=0)
            self.is_traffic = False  # It is a second look at what was answered before.


def _whole_number(option: str, text: str, least: int) -> int:
    if not re.fullmatch(r"0|[1-9][0-9]{0,8}", text) or int(text) < least:
        raise InputError(f"{option} must be a whole number from {least}, not {shorten(text)}.")
    return int(text)


def _is_true(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise InputError(f"details must be true or false, not {shorten(text)}.")
    return text.lower() in ("true", "1")


def ping(service: Service, request: Request) -> Reply:
    return json_reply({"status": "Healthy"})


MODEL = "{name}[/{version}]"
ROUTES = [
    Route(
        "POST PUT",
        f"/predictions/{MODEL}",
        Prediction.submit,
        "Predict, as in TorchServe",
        "Data",
        "Answer",
        "top_k details",
    ),
    Route(
        "POST PUT",
        f"/explanations/{MODEL}",
        Explanation.submit,
        "Show what drove the answer",
        "Data",
        "Explained",
        "sample",
    ),
    Route("GET POST PUT", "/ping", ping, "Liveness, as in TorchServe", is_open=True),
]

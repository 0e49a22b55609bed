"""TorchServe's settings: config.properties for the server, and model-config.yaml for each archive."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from convserve.errors import ConvserveError, InvalidModelError, shorten
from convserve.server.protocols.management_forms import MOST_WORKERS

from .properties import parse_properties
from .unpacking import Archive

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,199}")
VERSION = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,99}")
ENVELOPES = ("body", "json", "kserve", "kservev2")
READ_ONE_REQUEST = ("kserve", "kservev2")  # These envelopes would drop all of a batch but its first request.
FOREVER = 2**31 - 1
NUMBERS = {  # The settings of a model that are whole numbers, with the least and the most of each.
    "minWorkers": (0, MOST_WORKERS),
    "maxWorkers": (0, FOREVER),
    "batchSize": (1, 65_536),
    "maxBatchDelay": (0, FOREVER),
    "responseTimeout": (1, FOREVER),
    "startupTimeout": (1, FOREVER),
    "jobQueueSize": (1, FOREVER),
    "clientTimeoutInMills": (0, FOREVER),
}
DEFAULTS = {  # The properties that give every model one of those.
    "default_workers_per_model": "minWorkers",
    "default_response_timeout": "responseTimeout",
    "default_startup_timeout": "startupTimeout",
    "job_queue_size": "jobQueueSize",
}
OTHERS_HONOURED = (
    "blacklist_env_vars decode_input_request enable_envvars_config limit_max_image_pixels load_models metrics_config "
    "model_snapshot models number_of_gpu service_envelope"
)
HONOURED = {*DEFAULTS, *OTHERS_HONOURED.split()}
INSTEAD = {
    "inference_address management_address metrics_address": "use --host and --port",
    "grpc_inference_port": "use --grpc-port",
    "model_store": "use --mar",
    "certificate_file private_key_file keystore": "use --tls-cert and --tls-key",
    "cors_allowed_origin": "use --cors",
    "max_request_size": "set CONVSERVE_MAX_BODY_BYTES",
    "max_response_size": "set CONVSERVE_MAX_REPLY_BYTES",
    "disable_token_authorization": "CONVSERVE_API_KEY decides",
    "enable_model_api": "CONVSERVE_MANAGEMENT_KEY decides",
    "install_py_dep_per_model useVenv": "install the requirements beside convserve",
    "maxRetryTimeoutInSec": "a handler is restarted for as long as it fails",
    "metrics_mode model_metrics_auto_detect": "every metric is always on the metrics port",
    "workflow_store": "workflows are not served",
}
IGNORED_IN_YAML = (  # The rest of TorchServe's keys. Any other is the handler's own.
    "maxNumSequence",
    "maxRetryTimeoutInSec",
    "maxSequenceJobQueueSize",
    "sequenceMaxIdleMSec",
    "sequenceTimeoutMSec",
    "useJobTicket",
    "useVenv",
)
REFUSED = {
    "continuousBatching": "streaming",
    "asyncCommunication": "streaming",
    "sequenceBatching": "streaming sequences",
    "parallelType": "multi-GPU models",
    "torchrun": "multi-GPU models",
}


@dataclass
class ModelSettings:
    name: str
    version: str
    file: str
    not_honoured: list[str] = field(default_factory=list)
    gpus: list[int] = field(default_factory=list)  # Its processes take these in turn.
    is_from_startup: bool = False
    min_workers: int = 0
    max_workers: int = 0
    batch_size: int = 1
    max_batch_delay: int = 100  # milliseconds
    response_timeout: int = 120  # seconds
    startup_timeout: int = 120
    job_queue_size: int | None = None
    client_timeout_in_mills: int = 0

    def take(self, given: dict[str, Any]) -> None:
        """Take the numbers among these settings, under TorchServe's names. One that makes no sense is only named."""
        for key, (least, most) in NUMBERS.items():
            if key not in given:
                continue
            if re.fullmatch(r"[0-9]{1,10}", str(given[key])) and least <= int(given[key]) <= most:
                setattr(self, re.sub("([A-Z])", r"_\1", key).lower(), int(given[key]))
            else:
                self.not_honoured.append(f"{key}: {shorten(given[key])} (it must be from {least} to {most:,})")
        self.max_workers = max(self.min_workers, self.max_workers)


class ServerConfig:
    def __init__(self, path: Path | None, gpus: int) -> None:
        self._path = path
        self._given = given = _read(path) if path else {}
        self.not_honoured = [_with_advice(key) for key in given if key not in HONOURED]
        self.envelope = given.get("service_envelope") or None
        if self.envelope and self.envelope not in ENVELOPES:
            raise self._error("service_envelope", f"is not one of {', '.join(ENVELOPES)}")
        self.decodes = given.get("decode_input_request", "true") == "true"
        self.limits_pixels = given.get("limit_max_image_pixels", "true").lower() == "true"
        self.metrics_config = str(Path(given["metrics_config"]).resolve()) if given.get("metrics_config") else None
        if self.metrics_config and not Path(self.metrics_config).is_file():
            raise self._error("metrics_config", "is no file")
        try:
            self.hidden_variables = re.compile(given.get("blacklist_env_vars", ""))
        except re.error as error:
            raise self._error("blacklist_env_vars", f"is no regular expression: {error}") from None
        if not re.fullmatch(r"[0-9]{1,10}", most_gpus := given.get("number_of_gpu", str(gpus))):
            raise self._error("number_of_gpu", "is no whole number")
        self._gpus = min(gpus, int(most_gpus))
        self._snapshot = self._versions("model_snapshot")
        self._models = self._snapshot or self._versions("models")
        known = {*NUMBERS, "defaultVersion", "marName"}
        self.not_honoured += sorted(
            {f"models: {key}" for given in self._models.values() for key in given.keys() - known}
        )

    def to_load(self) -> list[tuple[str | None, str]] | None:
        """List the name, if it is given one, and the file of each archive to start with. None means all there are."""
        if self._snapshot:
            files = [(name, str(given.get("marName", f"{name}.mar"))) for (name, _), given in self._snapshot.items()]
        elif (listed := self._given.get("load_models", "all")).lower() == "all":
            return None
        else:
            pairs = [entry.strip().rpartition("=") for entry in listed.split(",") if entry.strip()]
            files = [(name, file) for name, _, file in pairs]
        for _, file in files:
            if "://" in file and not file.startswith("file://"):
                raise ConvserveError(f"{self._path} names a URL to load, and nothing is downloaded. Put it in --mar.")
        return [(name or None, PurePosixPath(file).name) for name, file in files]

    def is_default(self, name: str, version: str) -> bool:
        return self._models.get((name, version), {}).get("defaultVersion") is True

    def settings_for(
        self, archive: Archive, name: str | None, workers: int | None, asked: dict[str, Any]
    ) -> ModelSettings:
        """The archive's own file beats config.properties. What a register call asks beats both, for batches only.

        `workers` is the default at start-up. A register call passes None, and then only its own count or the archive's
        holds.
        """
        _check_servable(archive)
        name = name or str(archive.model.get("modelName") or archive.file.partition(".")[0])
        version = str(archive.model.get("modelVersion") or "1.0")
        if not NAME.fullmatch(name) or not VERSION.fullmatch(version):
            raise InvalidModelError(f"The name {shorten(name)} and version {shorten(version)} cannot go in a URL.")
        settings = ModelSettings(name, version, archive.file, is_from_startup=workers is not None)
        settings.gpus = self._gpus_for(archive.config, settings)
        defaults = {key: self._given[general] for general, key in DEFAULTS.items() if general in self._given}
        if defaults.get("minWorkers", "0") == "0":
            defaults["minWorkers"] = str(len(settings.gpus) or workers)
        general = defaults | self._models.get((name, version), {})
        if workers is None:
            general |= {"minWorkers": 0, "maxWorkers": 0}
        own = {key: value for key, value in archive.config.items() if value != 0 or key == "maxBatchDelay"}
        batches = {key: value for key, value in asked.items() if key in ("batchSize", "maxBatchDelay")}
        settings.min_workers = workers or 0  # It stays if the count that is given makes no sense.
        settings.take(general | asked | own | batches)
        settings.not_honoured += [_with_advice(key) for key in IGNORED_IN_YAML if archive.config.get(key)]
        if self.envelope in READ_ONE_REQUEST and settings.batch_size > 1:
            settings.not_honoured.append(f"batchSize (the {self.envelope} envelope reads one request at a time)")
            settings.batch_size = 1
        return settings

    def _gpus_for(self, config: dict[str, Any], settings: ModelSettings) -> list[int]:
        device, wanted = str(config.get("deviceType", "")).lower(), config.get("deviceIds")
        there = list(range(self._gpus))
        if device == "cpu":
            return []
        if device not in ("", "gpu") or (device and not there):
            settings.not_honoured.append(f"deviceType: {shorten(device)} (the server has no such device)")
        if isinstance(wanted, list) and wanted and all(gpu in there for gpu in wanted):
            return list(map(int, wanted))
        if wanted:
            settings.not_honoured.append(f"deviceIds (the server has {len(there)} GPUs)")
        return there

    def _versions(self, key: str) -> dict[tuple[str, str], dict[str, Any]]:
        """Both properties are JSON with the settings of each version of each model."""
        try:
            models = json.loads(self._given.get(key) or "{}")
            models = models.get("models", {}) if key == "model_snapshot" else models
            return {(name, version): {**each} for name in models.keys() for version, each in models[name].items()}  # noqa: SIM118
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise self._error(key, 'is not JSON of the form {"NAME": {"VERSION": {...}}}') from None

    def _error(self, key: str, problem: str) -> ConvserveError:
        return ConvserveError(f"In {self._path}, {key} {problem}: {shorten(self._given[key])}")


def _read(path: Path) -> dict[str, str]:
    given = parse_properties(path.read_text(encoding="utf-8-sig", errors="replace"))
    if given.get("enable_envvars_config", "").lower() == "true":
        given |= {name[3:].lower(): value for name, value in os.environ.items() if name.startswith("TS_")}
    return given


def _with_advice(key: str) -> str:
    return next((f"{key} ({advice})" for keys, advice in INSTEAD.items() if key in keys.split()), key)


def _check_servable(archive: Archive) -> None:
    if not archive.runtime.lower().startswith("python"):
        raise InvalidModelError(f"Its runtime is {shorten(archive.runtime)}, and convserve runs only Python handlers.")
    for key, feature in REFUSED.items():
        if archive.config.get(key):
            raise InvalidModelError(f"It sets {key}, and convserve does not serve {feature}.")
    if archive.config.get("parallelLevel") not in (None, 0, 1):
        raise InvalidModelError("It sets parallelLevel, and convserve does not serve multi-GPU models.")

"""The bodies, options and errors of the API, as its OpenAPI document describes them."""

from typing import Any

from convserve import errors

Json = dict[str, Any]
STRING, INTEGER, NUMBER, BOOLEAN = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))


def named(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _list(items: Json) -> Json:
    return {"type": "array", "items": items}


def _object(optional: str = "", /, **fields: tuple[Json, str]) -> Json:
    """Each field has a schema and a meaning. Those named in `optional`, separated by spaces, may be absent."""
    properties = {name: schema | {"description": meaning} for name, (schema, meaning) in fields.items()}
    required = [name for name in fields if name not in optional.split()]
    return {"type": "object", "required": required, "properties": properties}


def _any_of(meaning: str, *schemas: Json) -> Json:
    return {"description": meaning, "anyOf": list(schemas)}


POSITION = {
    "start": (INTEGER, "A window's first step, counted from 0."),
    "end": (INTEGER, "The step after a window's last."),
    "start_time": (STRING, "The time cell of a window's first step as it was written, or else seconds."),
    "end_time": (STRING, "The same for its last step."),
}
ANSWERED = {
    "label": (STRING, "The likeliest label."),
    "probabilities": (named("Ranking"), "The likeliest labels."),
}
UNFAMILIAR = (
    {"type": ["boolean", "null"]},
    "Whether the sample is unlike the training data, so that its label means little. It is null if the model "
    "cannot tell.",
)
SAMPLE = "Numbers in nested lists, an object keyed by column, or a file in base64."
SCHEMAS = {
    "Object": _object(),
    "Data": _object(data=({}, f"{SAMPLE} A list of samples gets a list of answers.")),
    "Instances": _object(instances=(_list({}), 'Samples: numbers in nested lists, or files as {"b64": "..."}.')),
    "Tensor": _object(
        name=(STRING, "An input may have any name."),
        datatype=(STRING, "FP32 or another number type, or BYTES for text and for files in base64."),
        shape=(_list(INTEGER), "Its first axis counts the samples."),
        data=(_list({}), "The values, flat or nested."),
    ),
    "Inputs": _object(inputs=(_list(named("Tensor")), "Exactly one tensor.")),
    "Ranking": {
        "description": "From label to probability, the likeliest first.",
        "type": "object",
        "additionalProperties": NUMBER,
    },
    "Details": _object(" ".join(POSITION), **ANSWERED, unfamiliar=UNFAMILIAR, **POSITION),
    "FailedWindow": _object(" ".join(POSITION), error=(STRING, "Why this window of a log has no answer."), **POSITION),
    "Answer": _any_of(
        "One sample gets a Ranking, or Details with details=true. Several samples, or a log's windows, get a list.",
        *map(named, ("Ranking", "Details", "FailedWindow")),
        _list(named("Answer")),
    ),
    "Explanation": _object(
        **ANSWERED,
        input=(_list({}), "The tensor that the model received: [C,H,W] or [C,L]."),
        importance=(_list({}), "[H,W] or [L]. Above 0, that pixel or step speaks for the label; below 0, against it."),
    ),
    "Explained": _any_of(
        "One sample gets an Explanation. Several samples, or a log's windows, get a list.",
        *map(named, ("Explanation", "FailedWindow")),
        _list(named("Explained")),
    ),
    "Predictions": _object(predictions=(_list(named("Answer")), "One for each instance.")),
    "Explanations": _object(explanations=(_list(named("Explained")), "One for each instance.")),
    "Outputs": _object(
        model_name=(STRING, "The model that answered."),
        model_version=(STRING, "Its version."),
        outputs=(_list(named("Tensor")), "Each has a row for each sample. The model's metadata orders the labels."),
    ),
    "Metadata": _object(
        name=(STRING, "The model's name."),
        versions=(_list(STRING), "Every version that can be asked for."),
        platform=(STRING, "What runs it."),
        inputs=(_list({}), "The name, datatype and shape of its input. A size of -1 is free."),
        outputs=(_list({}), "The same for each output."),
        labels=(_list(STRING), "In the order of the output probabilities."),
    ),
    "Models": _object(models=(_list(STRING), "The names of the models that are served.")),
    "Error": _object(
        code=(INTEGER, "The HTTP status."),
        type=(STRING, "TorchServe's name for this kind of error."),
        message=(STRING, "What went wrong, and how to mend it."),
    ),
    "KServeError": _object(error=(STRING, "What went wrong, and how to mend it.")),
}
OPTIONS = {
    "top_k": {"description": "How many labels to rank.", "schema": INTEGER | {"minimum": 1, "default": 5}},
    "details": {
        "description": "Answer with Details, which also tell unfamiliar input and where each window lies.",
        "schema": BOOLEAN | {"default": False},
    },
    "sample": {
        "description": "Explain only this one of the input's samples or windows, counted from 0.",
        "schema": INTEGER | {"minimum": 0},
    },
    "model_name": {"description": "Which model answers, if the server has several.", "schema": STRING},
}
ERRORS: dict[type[errors.ConvserveError], str] = {
    errors.InputError: "The input or an option does not fit the model. Sending it again will not help.",
    errors.UnauthorizedError: "The API key is missing or wrong.",
    errors.ModelNotFoundError: f"There is no such model, or no such version ({errors.VersionNotFoundError.type}).",
    errors.LimitError: "The input or its reply is over a limit. Send less at a time.",
    errors.ConvserveError: "The server failed. Its log has the cause.",
    errors.UnavailableError: "The server is overloaded or not ready. Retry after the seconds in Retry-After.",
}

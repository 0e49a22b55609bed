"""The names of a model's classes, in the forms that libraries save them in."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from convserve.errors import InputError

CONFIG_KEYS = ("id2label", "label_names", "labels")


def read_labels(path: Path) -> list[str]:
    try:
        text = path.read_text("utf-8-sig")
        is_json = text.lstrip()[:1] in ("[", "{")
        return in_order(json.loads(text) if is_json else list(filter(str.strip, text.splitlines())))
    except (ValueError, LookupError) as error:
        raise InputError(
            f"{path.name} is not a label per line, a JSON list, a map from 0, 1, 2..., or a config.json with "
            f"labels: {error}"
        ) from None


def config_labels(config: dict[str, Any]) -> list[str] | None:
    return next((in_order(config[key]) for key in CONFIG_KEYS if isinstance(config.get(key), list | dict)), None)


def in_order(found: Any) -> list[str]:
    """Take a list, {index: name}, TorchServe's {index: [id, name]}, {name: index}, or a config that holds one."""
    if isinstance(found, dict):
        if labels := config_labels(found):
            return labels
        by_index = {str(index): name for index, name in found.items()}
        if all(isinstance(index, int) for index in found.values()):
            by_index = {str(index): name for name, index in found.items()}
        found = [by_index[str(index)] for index in range(len(found))]
    return [str(name[-1] if isinstance(name, list) else name).strip() for name in found]


def distinct(names: list[str]) -> tuple[str, ...]:
    """ImageNet has two cranes, and a reply cannot have one key twice."""
    counts = Counter(names)
    return tuple(name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names))

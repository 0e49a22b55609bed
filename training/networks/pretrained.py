"""Pretrained weights, from the Hugging Face hub by their timm name or from a folder."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

import timm
from torch import nn

from convserve.errors import InputError
from convserve.store.manifest import checksum

from ..hub import download
from ..options import PresetName
from .backbones import Backbone, earlier_stages
from .network import Network

CONFIG, WEIGHTS = "config.json", "model.safetensors"
USUAL_SIDE, LARGEST_OWN_SIDE = 224, 384
SIDE_STEP = 32  # most backbones halve a picture five times


@dataclass(frozen=True)
class Pretrained:
    """A folder as timm saves it. The hub's cache holds such folders too."""

    folder: Path
    origin: dict[str, str]  # This goes into the manifest, so it holds no path of this machine.
    config: dict[str, Any]

    @classmethod
    def named(cls, name: str, announce: Callable[[str], None]) -> "Pretrained":
        if (Path(name) / CONFIG).is_file() and (Path(name) / WEIGHTS).is_file():
            folder = Path(name)
            origin = {"folder": folder.resolve().name, "revision": checksum((folder / WEIGHTS).read_bytes())}
        else:
            repository = _repository(name)
            folder = download(repository, [CONFIG, WEIGHTS], announce)
            origin = {"hub": repository, "revision": folder.name}
        with suppress(ValueError, LookupError, TypeError):
            config = json.loads((folder / CONFIG).read_bytes())
            if timm.is_model(config["architecture"]) and config.setdefault("pretrained_cfg", config)["input_size"]:
                return cls(folder, origin, config)
        raise InputError(f"{folder / CONFIG} does not describe a timm model, so it cannot be a backbone.")

    @property
    def _takes_one_size(self) -> bool:
        return bool(self.config["pretrained_cfg"].get("fixed_input_size"))

    def sides_for(self, height: float, width: float) -> tuple[int, int]:
        """Give pictures about as many pixels as those of pretraining had. Long ones stay long."""
        side = self.config["pretrained_cfg"]["input_size"][-1]
        side = side if side <= LARGEST_OWN_SIDE else USUAL_SIDE
        doublings = max(-3, min(3, round(math.log2(width / height))))
        if self._takes_one_size or not doublings:
            return side, side
        shorter = SIDE_STEP * max(1, round(side / 2 ** (abs(doublings) / 2) / SIDE_STEP))
        longer = SIDE_STEP * (side**2 // shorter // SIDE_STEP)
        return (shorter, longer) if doublings > 0 else (longer, shorter)

    def build(self, sides: tuple[int, int], classes: int) -> Network:
        arguments = self.config.get("model_args", {}) | ({"img_size": list(sides)} if self._takes_one_size else {})
        try:
            model = self._loaded(arguments)
            if getattr(model, "dynamic_img_size", False):  # ONNX cannot resample position embeddings as timm does.
                arguments |= {"dynamic_img_size": False, "img_size": list(sides)}
                model = self._loaded(arguments)
            stages = earlier_stages(model, sides)
            backbone = Backbone(
                architecture=self.config["architecture"], arguments=arguments, sides=sides, stages=stages
            )
            network = backbone.build(classes)
            network.body.get_submodule("0.model").load_state_dict(model.state_dict())
        except Exception as error:  # timm and its loaders raise many types
            reason = " ".join(str(error).split())[:300]
            raise InputError(
                f"{self.folder} does not load as a backbone for pictures of {list(sides)}: {reason}"
            ) from error
        described = self.config["pretrained_cfg"]
        network.normalise.set(described["mean"], described["std"])
        return network

    def _loaded(self, arguments: dict[str, Any]) -> nn.Module:
        headless: dict[str, Any] = arguments | {"num_classes": 0}
        return timm.create_model(f"local-dir:{self.folder}", pretrained=True, **headless)


def _repository(name: str) -> str:
    if name.startswith("hf:"):
        return name.removeprefix("hf:")
    if not timm.is_model(name.removeprefix("timm/")) and ("/" in name.removeprefix("timm/") or Path(name).exists()):
        raise InputError(f"--arch {name} is not a folder with timm's {CONFIG} and {WEIGHTS}.")
    with suppress(RuntimeError):  # which is timm's answer to an unknown tag
        described = timm.models.get_pretrained_cfg(name.removeprefix("timm/"))
        if described and described.hf_hub_id:
            return described.hf_hub_id
    known = [*get_args(PresetName), *timm.list_models(), *timm.list_pretrained()]
    nearest = get_close_matches(name, [other for other in known if other != name], 1, 0)[0]
    raise InputError(
        f"There is no network {name!r} with weights. Did you mean {nearest!r}? --arch takes "
        f"{', '.join(get_args(PresetName))}, the name of a pretrained timm model, or a folder."
    )

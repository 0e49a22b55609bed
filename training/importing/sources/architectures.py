"""Networks that timm or torchvision builds, with the preprocessing that the library pairs with them."""

import math
from typing import Any

import timm
import timm.data
import torchvision
from torch import nn

from convserve.errors import InputError, some

from ...checkpoint import Tensors
from ..originals import Original, TorchOriginal
from ..preparation import Preparation
from .found import Found
from .labels import config_labels

TORCHVISION = "torchvision/"
WRAPPERS = ("module.", "_orig_mod.", "model.")  # DataParallel, torch.compile and Lightning put these before each key.


def as_architecture(state: Tensors, arch: str) -> Found:
    """A name that both libraries have is timm's, unless only torchvision's network fits the weights."""
    while prefix := next((prefix for prefix in WRAPPERS if all(key.startswith(prefix) for key in state)), None):
        state = {key.removeprefix(prefix): value for key, value in state.items()}
    name = arch.removeprefix(TORCHVISION).removeprefix("timm/")
    builders = []
    if not arch.startswith(TORCHVISION) and timm.is_model(name):
        builders.append(_of_timm)
    if not arch.startswith("timm/") and name in torchvision.models.list_models(torchvision.models):
        builders.append(_of_torchvision)
    problems = []
    for build in builders:
        try:
            return build(state, name)
        except InputError as error:
            problems.append(error)
    raise problems[0] if problems else InputError(f"--arch {arch} is no network of timm's or torchvision's.")


def described_by_timm(model: Original, config: dict[str, Any], classes: int) -> Found:
    """`config` is what timm calls a pretrained_cfg."""
    data = timm.data.resolve_data_config(pretrained_cfg=config)
    channels, height, width = data["input_size"]
    scaled = math.floor(height / data["crop_pct"]), math.floor(width / data["crop_pct"])
    is_squashed, is_square_crop = data["crop_mode"] == "squash", data["crop_mode"] == "center" and height == width
    is_known = (is_squashed or is_square_crop) and data["crop_pct"] <= 1
    preparation = Preparation(
        (channels, height, width),
        mean=tuple(data["mean"]),
        std=tuple(data["std"]),
        resize=None if not is_known else scaled if is_squashed else scaled[0],
        interpolation=data["interpolation"],
    )
    unknown = f"The model's way of resizing ({data['crop_mode']}, to {height} by {width}) is not one of convserve's."
    labels = config_labels(config) or _imagenet_labels(config | {"num_classes": classes})
    return Found(model, preparation, labels, unknown_resizing="" if is_known else unknown)


def _of_timm(state: Tensors, name: str) -> Found:
    try:
        found = timm.get_pretrained_cfg(name)
    except RuntimeError as error:  # The name's tag is unknown.
        raise InputError(str(error)) from None
    config = found.to_dict() if found else {}
    head, stem = (_weight_of(state, config.get(part)) for part in ("classifier", "first_conv"))
    classes = config.get("num_classes", 1000) if head is None else len(head)
    channels = 1 if stem is not None and stem.ndim == 4 and stem.shape[1] == 1 else 3
    network = _loaded(timm.create_model(name, num_classes=classes, in_chans=channels), state, name)
    config["input_size"] = (channels, *config.get("input_size", (3, 224, 224))[1:])
    return described_by_timm(network, config, classes)


def _of_torchvision(state: Tensors, name: str) -> Found:
    if name in ("inception_v3", "googlenet"):
        raise InputError(
            f"A state_dict does not record whether torchvision's {name} rescales its input. Save the whole model "
            "with torch.jit.trace(model.eval(), example).save('model.pt'), and import that."
        )
    classes = len(next(reversed([value for key, value in state.items() if key.endswith("bias")]), [0, 0]))
    network = _loaded(torchvision.models.get_model(name, num_classes=classes), state, name)
    weights = torchvision.models.get_model_weights(name).DEFAULT
    steps = weights.transforms()
    preparation = Preparation(
        (3, steps.crop_size[0], steps.crop_size[0]),
        mean=tuple(steps.mean),
        std=tuple(steps.std),
        resize=steps.resize_size[0],
        interpolation=steps.interpolation.value,
    )
    categories = weights.meta["categories"]
    return Found(network, preparation, categories if len(categories) == classes else None)


def _weight_of(state: Tensors, layers: str | tuple[str, ...] | None) -> Any:
    return state.get(f"{layers[0] if isinstance(layers, tuple) else layers}.weight")


def _loaded(network: nn.Module, state: Tensors, name: str) -> TorchOriginal:
    wanted = network.state_dict()
    try:
        network.load_state_dict(state)
    except RuntimeError:
        reshaped = {key for key in wanted.keys() & state.keys() if wanted[key].shape != state[key].shape}
        raise InputError(
            f"The weights do not fit {name}. They differ at {some(sorted(reshaped | (wanted.keys() ^ state.keys())))}. "
            "If you changed the network, save it whole: torch.jit.trace(model.eval(), example).save('model.pt')"
        ) from None
    return TorchOriginal(network)


def _imagenet_labels(config: dict[str, Any]) -> list[str] | None:
    """Timm's configs leave ImageNet's labels out, and timm knows them by their number."""
    if not (subset := timm.data.infer_imagenet_subset(config)):
        return None
    imagenet = timm.data.ImageNetInfo(subset)
    return [imagenet.index_to_description(index) for index in range(imagenet.num_classes())]

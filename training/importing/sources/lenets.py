"""The state_dict of a LeNet, as tutorials save it, to a network. Layers are told by their shapes, not their names."""

import math
from dataclasses import replace

from torch import nn

from convserve.errors import InputError
from convserve.store.manifest import WEIGHTS

from ...checkpoint import Tensors, to_safetensors
from ...networks.layers import Activation, Conv, Dense, Layer, Plain, Pool, build
from ...networks.network import Network
from ...options import ActivationName, PoolName
from ..originals import TorchOriginal
from ..preparation import Preparation
from .found import Found

CLASSIC, LENET_5 = (20, 50, 500), (6, 16, 120, 84)


def as_lenet(found: Found, preparation: Preparation, activation: ActivationName | None, pool: PoolName | None) -> Found:
    assert isinstance(found.model, dict) and preparation.shape
    try:
        layers, network = _lenet(found.model, preparation.shape, activation, pool)
    except InputError as error:
        if not found.needs_code:
            raise
        advice = "The archive's network is built by its own Python file. If you trust that, pass --trust-code."
        raise InputError(f"{advice} {error}") from None
    found = replace(found, model=TorchOriginal(nn.Sequential(network.body, network.head)))
    if preparation.bgr:  # A list of layers cannot reorder channels.
        return found
    network.normalise.set(*preparation.normalisation())
    weights = to_safetensors(network.as_stored().state_dict())
    return replace(found, layers=tuple(layer.model_dump(mode="json") for layer in layers), files={WEIGHTS: weights})


def _lenet(
    state: Tensors, shape: tuple[int, ...], activation: ActivationName | None, pool: PoolName | None
) -> tuple[tuple[Layer, ...], Network]:
    pairs = [
        (value, state.get(key.removesuffix("weight") + "bias"))
        for key, value in state.items()
        if key.endswith("weight")
    ]
    # The first convolution is the only one of 6 or 20 filters. Each later layer reads what the one before gives.
    widths = CLASSIC if len(pairs) == 4 else LENET_5
    last = next((pair for pair in pairs if pair[0].shape[1:] == widths[-1:]), None)
    hidden = [next((pair for pair in pairs if pair is not last and pair[0].shape[:1] == (w,)), None) for w in widths]
    ordered = [pair for pair in [*hidden, last] if pair]
    for padding in (0, 2) if widths == LENET_5 else (0,):
        flat = widths[1] * math.prod(((side + 2 * padding - 4) // 2 - 4) // 2 for side in shape[1:])
        wanted = [25 * shape[0], 25 * widths[0], flat, *widths[2:]]
        if len(state) == 2 * len(wanted) and [math.prod(weight.shape[1:]) for weight, _ in ordered] == wanted:
            break
    else:  # a state_dict records neither activations nor pooling, so any other network would be a guess
        raise InputError(
            f"This state_dict is not the classic LeNet (conv 20, conv 50, dense 500) or LeNet-5 (6, 16, 120, 84) for "
            f"input {list(shape)}. For a network of timm's or torchvision's, name it with --arch. Otherwise save the "
            f"whole model and import that: torch.jit.trace(model.eval(), torch.zeros(1, *{shape})).save('model.pt')"
        )
    if widths == LENET_5 and not (activation and pool):
        raise InputError(
            "Tutorials build LeNet-5 in several ways, and a state_dict does not say which. Copy them from its code: "
            "--activation relu --pool max, or for example --activation tanh --pool average."
        )
    bend, shrink = Activation(name=activation or "relu"), Pool(name=pool or "max")
    layers: list[Layer] = [Conv(width=widths[0], kernel=5, padding=padding), bend, shrink]
    layers += [Conv(width=widths[1], kernel=5), bend, shrink, Plain(kind="flatten")]
    for width in widths[2:]:
        layers += [Dense(width=width), bend]
    layers.append(Dense(width=len(ordered[-1][0])))
    network = build(layers, shape)
    weighted = [module for module in network.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    for module, (weight, bias) in zip(weighted, ordered, strict=True):
        module.load_state_dict({"weight": weight.reshape(module.weight.shape), "bias": bias})  # LeNet-5's C5 is dense
    return tuple(layers), network

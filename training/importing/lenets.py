"""The state_dict of a LeNet, as tutorials save it, to a network. Layers are told by their shapes, not their names."""

import math

from torch import nn

from convserve.errors import InputError

from ..checkpoint import Tensors
from ..networks.layers import Activation, Conv, Dense, Layer, Plain, Pool, build
from ..networks.network import Network
from ..options import ActivationName, PoolName

CLASSIC, LENET_5 = (20, 50, 500), (6, 16, 120, 84)


def lenet(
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
            f"input {list(shape)}: its weights have shapes {[tuple(weight.shape) for weight, _ in pairs[:8]]}. Save "
            f"the whole model and import that: torch.jit.trace(model.eval(), torch.zeros(1, *{shape})).save('model.pt')"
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

"""A timm model as the body of a network."""

import math
from typing import Annotated, Any

import torch
from pydantic import Field, JsonValue, PositiveInt
from torch import nn
from torch.nn import functional

from convserve.store.contract import Stored

from .network import Network, Part

GRID = 3
GRID_FEATURES = 2048  # a stage with many channels gets a coarser grid
FAINTEST_CONTRAST = 0.1  # in normalised units; a blank picture must not have its noise blown up


class Backbone(Stored):
    """This is all that it takes to build the body again, with no download."""

    architecture: Annotated[str, Field(pattern=r"^\w+$")]
    arguments: dict[str, JsonValue]
    sides: tuple[PositiveInt, PositiveInt]  # other input is resized to these
    stages: tuple[str, ...]  # the modules whose feature maps are features too
    has_grid: bool = True
    evens_light: bool = False  # Every picture is brought to one brightness and contrast.

    def build(self, classes: int) -> Network:
        import timm  # It takes a second, which other networks should not pay.

        arguments: dict[str, Any] = self.arguments | {"pretrained": False, "num_classes": 0}
        body = Features(timm.create_model(self.architecture, **arguments), self)
        with torch.no_grad():
            width = body.eval()(torch.zeros(1, 3, *self.sides)).shape[1]
        # Grey input becomes colour as it is normalised with three means.
        return Network((3, *self.sides), [Part(self.architecture, body)], nn.Linear(width, classes), is_pretrained=True)


class Features(nn.Module):
    """It gives the model's own features, then the mean of some earlier stages, then those stages on a coarse grid.

    The model's own features say what is in a picture. The earlier ones add texture, and their grid says what is where.
    """

    def __init__(self, model: nn.Module, backbone: Backbone) -> None:
        super().__init__()
        self.model, self.backbone = model, backbone

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat(self.overall_and_placed(x), 1)

    def overall_and_placed(self, x: torch.Tensor) -> list[torch.Tensor]:
        """Return the features of the whole picture, followed by the grid of each stage."""
        if x.shape[2:] != self.backbone.sides:
            x = functional.interpolate(x, self.backbone.sides, mode="bilinear")
        if self.backbone.evens_light:
            x = x - x.mean((1, 2, 3), keepdim=True)
            x = x / (x.square().mean((1, 2, 3), keepdim=True) + FAINTEST_CONTRAST**2).sqrt()
        own, maps = run_with_stages(self.model, self.backbone.stages, x)
        overall = torch.cat([own, *(stage.mean((2, 3)) for stage in maps.values())], 1)
        return [overall, *map(_on_a_grid, maps.values())] if self.backbone.has_grid else [overall]


def features_of(network: Network) -> Features:
    return next(module for module in network.body if isinstance(module, Features))


def earlier_stages(model: Any, sides: tuple[int, int]) -> tuple[str, ...]:
    """Name the two stages before the last. A transformer has none, since its blocks give no feature maps."""
    try:
        last = model.feature_info[-1]["module"]
    except (AttributeError, LookupError):
        return ()
    siblings = [name for name, _ in model.named_modules() if name.rpartition(".")[0] == last.rpartition(".")[0]]
    names = tuple(siblings[: siblings.index(last)][-2:]) if last in siblings else ()
    with torch.no_grad():
        maps = run_with_stages(model.eval(), names, torch.zeros(1, 3, *sides))[1]
    has_channels_first = getattr(model, "output_fmt", "NCHW") == "NCHW"
    return tuple(name for name, x in maps.items() if has_channels_first and torch.is_tensor(x) and x.ndim == 4)


def run_with_stages(model: nn.Module, names: tuple[str, ...], x: torch.Tensor) -> tuple[Any, dict[str, Any]]:
    maps: dict[str, Any] = {}
    stages = {model.get_submodule(name): name for name in names}
    hooks = [stage.register_forward_hook(lambda stage, _, y: maps.update({stages[stage]: y})) for stage in stages]
    try:
        return model(x), maps
    finally:
        for hook in hooks:
            hook.remove()


def _on_a_grid(maps: torch.Tensor) -> torch.Tensor:
    """Cells overlap as far as it takes to cover the whole map."""
    channels, height, width = map(int, maps.shape[1:])
    cells = max(1, min(GRID, height, width, math.isqrt(GRID_FEATURES // channels)))
    stride = height // cells, width // cells
    window = height - (cells - 1) * stride[0], width - (cells - 1) * stride[1]
    return functional.avg_pool2d(maps, window, stride).flatten(1)

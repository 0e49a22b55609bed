"""What every source gives."""

from dataclasses import dataclass, field

from pydantic import JsonValue

from ...checkpoint import Tensors
from ..originals import Original
from ..preparation import Preparation

HUB = "hf:"


@dataclass(frozen=True)
class Found:
    """A model, or the weights for one, and whatever its source says about it."""

    model: Original | Tensors
    preparation: Preparation = field(default_factory=Preparation)
    labels: list[str] | None = None
    multi_label: bool = False
    name: str | None = None
    version: str | None = None
    origin: dict[str, JsonValue] = field(default_factory=dict)
    hint: str = ""  # why the source does not say how its input is prepared
    unknown_resizing: str = ""  # how the source resizes, where a contract cannot do the same
    needs_code: bool = False  # The weights came with Python that builds their network.
    # A network that is a list of our layers keeps those and its weights, for `convserve inspect`.
    layers: tuple[dict[str, JsonValue], ...] = ()
    files: dict[str, bytes] = field(default_factory=dict)

"""Which network a run trains and which input it takes: as told, else as the default version, else as suits the data."""

from contextlib import suppress
from typing import TYPE_CHECKING

from rich.console import Console

from convserve.errors import ConvserveError, InputError
from convserve.store.contract import ImageContract, SignalContract
from convserve.store.manifest import Bundle
from convserve.store.versions import Store

from .data.contracts import DEFAULT_SIDE_CAP, Inferred
from .data.dataset import Dataset
from .data.split import Split
from .hub import UnreachableError
from .learning.probes import choose_for_one_class, choose_for_signals
from .networks.presets import PRESETS, SOLVED
from .options import Options

if TYPE_CHECKING:
    from .networks.pretrained import Pretrained

DEFAULT_BACKBONE = "mobilenetv3_large_100.ra_in1k"


class Choice:
    """It is made in steps: reading needs `options`, `settle` a look at the data, and `settle_front_end` all of it."""

    def __init__(self, options: Options, store: Store, name: str, console: Console) -> None:
        self.options, self._console = options, console
        self.pretrained: Pretrained | None = None
        self.backbone_sides = (0, 0)
        if options.one_class:
            _check_suits_one_class(options)
        if options.arch and options.arch not in PRESETS:
            if options.layer_flags:
                raise InputError(f"--{options.layer_flags[0]} shapes a network from scratch, not {options.arch}.")
            self.pretrained = self._find(options.arch)
        self._default = self._default_to_follow(store, name)
        kept = self._default.manifest.input if self._default else None
        if isinstance(kept, SignalContract) and kept.windows and not (options.window or options.length or options.fit):
            self.options = options.model_copy(
                update={"window": kept.shape[1], "stride": options.stride or kept.windows.stride}
            )

    def settle(self, inferred: Inferred) -> ImageContract | SignalContract:
        """Choose the network, and return the contract that goes with it."""
        contract = inferred.contract
        default = self._default if self._default and self._default.manifest.input.kind == contract.kind else None
        if default:
            self._follow(default)
        elif not self.options.arch and self.options.one_class and contract.kind == "image":
            self.pretrained = self._find(DEFAULT_BACKBONE)
            self.options = self.options.model_copy(update={"arch": DEFAULT_BACKBONE})
        elif not self.options.arch and self._are_photos(inferred):
            self._try_the_default_backbone()
        if self.pretrained and not isinstance(contract, ImageContract):
            raise InputError(f"{self.options.arch} takes images, and the data holds signals. Use --arch cnn1d.")
        if self.pretrained and isinstance(contract, ImageContract):
            contract = self._for_backbone(self.pretrained, contract, inferred)
        if default:
            contract = self._with_input_of(default.manifest.input, contract, inferred)
        if isinstance(contract, ImageContract) and (inferred.are_files or self.options.size):
            self.backbone_sides = contract.shape[1:]
        return contract

    def settle_front_end(self, data: Dataset, split: Split) -> None:
        if data.contract.kind == "signal" and not self.options.arch:
            verdict = (
                choose_for_one_class(data) if self.options.one_class else choose_for_signals(data, split, self.options)
            )
            self._console.print(verdict.describe())
            self.options = self.options.model_copy(update={"arch": verdict.arch})
        if self.options.arch == "cnn1d" and not self.options.lr and "optimizer" not in self.options.model_fields_set:
            self.options = self.options.model_copy(update={"optimizer": "muon"})

    def _default_to_follow(self, store: Store, name: str) -> Bundle | None:
        with suppress(ConvserveError):
            bundle = store.open(name)
            if float32_version := bundle.manifest.training.get("quantized_from"):
                bundle = store.open(name, str(float32_version))
            arch = bundle.manifest.training.get("arch")  # which an imported model lacks
            if bool(bundle.manifest.training.get("one_class")) != self.options.one_class:
                return None
            asks_for_layers = self.options.layer_flags or self.options.handwriting
            if arch and self.options.arch in (None, arch) and (arch in PRESETS or not asks_for_layers):
                return bundle
        return None

    def _follow(self, default: Bundle) -> None:
        if self.options.arch:
            return
        arch, origin = str(default.manifest.training["arch"]), default.manifest.training.get("backbone")
        if arch in SOLVED and (self.options.layer_flags or self.options.descent_flags):
            return  # It could not obey them, so the network is chosen anew.
        self._console.print(f"Keeping the network ({arch}) and the input of {default}. To choose anew, give --arch.")
        if isinstance(origin, dict):
            if "hub" not in origin:
                raise InputError(f"{default} was trained from the folder {arch}. Give its path with --arch.")
            self.pretrained = self._find(f"hf:{origin['hub']}")
        self.options = self.options.model_copy(update={"arch": arch})

    def _are_photos(self, inferred: Inferred) -> bool:
        if not inferred.own_sides or self.options.handwriting or self.options.layer_flags:
            return False
        sizes = [inferred.own_sides, self.options.sides or inferred.own_sides]
        return all(height * width > DEFAULT_SIDE_CAP**2 for height, width in sizes)

    def _try_the_default_backbone(self) -> None:
        try:
            self.pretrained = self._find(DEFAULT_BACKBONE)
        except UnreachableError as error:
            self._console.print(f"{error}\nTraining cnn2d from scratch instead, which is far less accurate on photos.")
        else:
            self.options = self.options.model_copy(update={"arch": DEFAULT_BACKBONE})

    def _find(self, arch: str) -> "Pretrained":
        from .networks.pretrained import Pretrained  # timm takes a second to load, which other networks do not pay.

        return Pretrained.named(arch, self._console.print)

    def _for_backbone(self, pretrained: "Pretrained", contract: ImageContract, inferred: Inferred) -> ImageContract:
        """Stretching keeps the whole picture, and spends no pixel on a border. Arrays keep the size that they have."""
        sides = pretrained.sides_for(*(inferred.own_sides or contract.shape[1:]))
        self.backbone_sides = max(sides, contract.shape[1:], key=lambda pair: pair[0] * pair[1])
        if not inferred.are_files or contract.handwriting:
            return contract
        shape = (contract.shape[0], *(self.options.sides or sides))
        return contract.model_copy(update={"shape": shape, "fit": self.options.fit or "stretch"})

    def _with_input_of(
        self, kept: ImageContract | SignalContract, contract: ImageContract | SignalContract, inferred: Inferred
    ) -> ImageContract | SignalContract:
        """Take from the default version what was only inferred, as far as the data can be brought to it."""
        told, changes = self.options, {}
        if isinstance(kept, ImageContract) and isinstance(contract, ImageContract):
            handwriting = told.handwriting if "handwriting" in told.model_fields_set else kept.handwriting
            if handwriting == kept.handwriting and (inferred.are_files or contract.shape == kept.shape):
                self.options = told.model_copy(update={"handwriting": handwriting})
                changes = kept.model_dump(include={"background", "handwriting"})
                changes |= {"shape": (kept.shape[0], *(told.sides or kept.shape[1:])), "fit": told.fit or kept.fit}
        elif isinstance(kept, SignalContract) and isinstance(contract, SignalContract) and kept.variable_length:
            accepted = range(kept.variable_length.shortest, kept.variable_length.longest + 1)
            takes_the_data = (
                all(length in accepted for length in inferred.lengths) and kept.shape[0] == contract.shape[0]
            )
            if takes_the_data and not (told.length or told.fit or told.window):
                changes = {"shape": kept.shape, "variable_length": kept.variable_length}
        return contract.model_copy(update=changes)


def _check_suits_one_class(options: Options) -> None:
    """With one class there is nothing to learn features from, so they must be fixed or pretrained."""
    if flags := options.layer_flags + options.descent_flags:
        raise InputError(f"--one-class trains no layers, so --{flags[0]} does not apply.")
    if options.arch in PRESETS and options.arch not in SOLVED:
        raise InputError(f"--one-class takes a pretrained backbone, spectrum or profile, and not {options.arch}.")

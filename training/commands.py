"""The commands that need the `train` extra."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from convserve.flags import DEFAULT_STORE, PUBLISHING, SWITCH, WHERE, DeviceFlag, ModelName, StoreFlag, Tables, section
from convserve.reading.uris import shown
from convserve.store.contract import ImageFit, Interpolation

from .options import LEARNING, ActivationName, PoolName, TypedOptions

Promote = Annotated[
    bool, PUBLISHING, Parameter(help="Make it the default if it beats guessing and is no worse than the default.")
]
FEEDING = section("How the model was fed in training", 1)
NETWORK = section("What its files do not say", 2)


def train(
    data: str,
    /,
    *more: str,
    name: str,
    test: str | None = None,
    recipe: Annotated[Path | None, LEARNING] = None,
    options: Annotated[TypedOptions | None, Parameter(name="*")] = None,
    table: Tables = None,
    promote: Promote = True,
    examples: Annotated[bool, SWITCH, PUBLISHING] = False,
    store: StoreFlag = DEFAULT_STORE,
    runs: Annotated[Path, WHERE] = Path("runs"),
    device: DeviceFlag = "auto",
) -> None:
    """Train a model, export it and publish it.

    Args:
        data: A folder per class of images or recordings, a table, or an archive; or mnist, fashion-mnist or cifar10.
        more: More labelled data, or the folder of serve --keep-unsure, of which the reviewed files are read.
        name: The model's name in the store and in URLs.
        test: Labelled data to measure the finished model on.
        recipe: A TOML file of options. Flags override it.
        examples: Put a sample of each class in the bundle, for the playground. Every client can see them.
        runs: Where checkpoints go.
    """
    flags = dict(locals())  # each has the name of its keyword
    del flags["options"], flags["table"], flags["more"]
    flags["data"] = sources = [data, *more]
    print(f"Training {name} on {' and '.join(map(shown, sources))}.", flush=True)  # Torch takes seconds to load.
    from . import train

    given = {name: value for name, value in asdict(table).items() if value is not None} if table else {}
    given |= {name: getattr(options, name) for name in options.model_fields_set} if options else {}
    train(**flags, **given)


def export(checkpoint: Path, /, *, name: str, promote: Promote = True, store: StoreFlag = DEFAULT_STORE) -> None:
    """Publish a checkpoint as TorchScript and ONNX.

    Args:
        checkpoint: A folder under runs/.
        name: The model's name in the store and in URLs.
    """
    from . import export

    print(export(checkpoint, name, store, promote=promote).describe())


def import_(
    file: str,
    /,
    *,
    name: str | None = None,
    input_shape: str | None = None,
    labels: Path | None = None,
    mean: Annotated[str | None, FEEDING] = None,
    std: Annotated[str | None, FEEDING] = None,
    resize: Annotated[int | None, FEEDING] = None,
    crop: Annotated[int | None, FEEDING] = None,
    fit: Annotated[ImageFit | None, FEEDING] = None,
    interpolation: Annotated[Interpolation | None, FEEDING] = None,
    bgr: Annotated[bool | None, FEEDING] = None,
    handwriting: Annotated[bool, FEEDING] = False,
    output: Annotated[str | None, NETWORK] = None,
    multi_label: Annotated[bool, SWITCH, NETWORK] = False,
    arch: Annotated[str | None, NETWORK] = None,
    activation: Annotated[ActivationName | None, NETWORK] = None,
    pool: Annotated[PoolName | None, NETWORK] = None,
    trust_code: Annotated[bool, SWITCH] = False,
    check: str | None = None,
    table: Tables = None,
    promote: Promote = True,
    store: StoreFlag = DEFAULT_STORE,
) -> None:
    """Publish a classifier that was trained elsewhere. TorchScript is a program: import only files you trust.

    Flags override what the model's own files say.

    Args:
        file: hf:ORG/NAME, a timm or Transformers folder, ONNX, TorchScript, a .pt2, a state_dict or a .mar.
        name: The model's name in the store. Default for a hub model, a folder or a .mar: its own.
        input_shape: C,H,W for images or C,L for signals.
        labels: A label per line, a JSON list, an index_to_name.json or a config.json. Default: 0, 1, 2...
        mean: Subtracted from pixels that run from 0 to 1: one number, or one per channel.
        std: What pixels are then divided by.
        resize: Scale an image's shorter side to this, then take the centre.
        crop: The side of that centre. Default: the input shape's.
        fit: How another size is fitted without --resize. Default: stretch.
        interpolation: How images are scaled. Default: bilinear.
        bgr: The model takes blue first, as OpenCV gives it. --mean and --std are then in that order too.
        handwriting: Bring input to MNIST's form first.
        output: Which of several outputs holds the scores: its name, or its position in a tuple from 0.
        multi_label: The model gives logits that each take their own sigmoid.
        arch: The timm network, or torchvision/NAME, that a state_dict belongs to.
        activation: For a LeNet's state_dict, which does not record it. Required for LeNet-5; otherwise relu.
        pool: The same, for pooling. Required for LeNet-5; otherwise max.
        trust_code: Run Python that comes with the model, such as an eager .mar's model file or a pickle.
        check: Labelled data to measure the model on. It is published only if it clearly beats chance.
    """
    flags = dict(locals())  # each has the name of its keyword
    del flags["table"]
    from . import import_model

    publication = import_model(**flags, **(asdict(table) if table else {}))
    from .importing.bundles import summary

    print(summary(publication.bundle.manifest), publication.describe(), sep="\n")


def quantize(name: ModelName, /, *, data: str, table: Tables = None, store: StoreFlag = DEFAULT_STORE) -> None:
    """Publish an int8 version for CPUs, if it answers as the float32 one does.

    Args:
        data: Labelled data, as for evaluate. A part calibrates, and the rest checks the result.
    """
    from . import quantize

    print(quantize(name, data, store=store, **(asdict(table) if table else {})).describe())


def inspect(
    name: ModelName, file: str | None = None, /, *, output: Path | None = None, store: StoreFlag = DEFAULT_STORE
) -> None:
    """List a model's layers, or draw what it sees in a file.

    Args:
        file: An input to follow through the network. Of several samples, the first is drawn.
        output: Where the picture goes. Default: NAME-inspect.png.
    """
    from . import inspect

    print(inspect(name, file, output=output, store=store))

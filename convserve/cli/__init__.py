"""The `convserve` command. Each command's module is imported only when it runs."""

import keyword
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from cyclopts import App, Group, Parameter

from convserve.errors import ConvserveError

COMMANDS = {
    "Make a model": {
        "train": ("convserve.training.commands", "Train a model, export it and publish it."),
        "import": ("convserve.training.commands", "Publish a model from the Hugging Face Hub, a folder or a file."),
        "demo": ("convserve.cli.demo", "Train the sample models that are missing, then serve."),
    },
    "Use a model": {
        "serve": ("convserve.cli.serve", "Serve the store with the built-in server."),
        "predict": ("convserve.cli.predict", "Classify files, printing a line of JSON per sample."),
        "score": ("convserve.cli.score", "Score any amount of data into a file, here or on Ray."),
        "evaluate": ("convserve.cli.predict", "Measure a model on labelled data."),
        "inspect": ("convserve.training.commands", "List a model's layers, or draw what it sees in a file."),
    },
    "Manage versions": {
        "models": ("convserve.cli.store", "List the models and versions in the store."),
        "promote": ("convserve.cli.store", "Make a version the default, or try it beside the default."),
        "export": ("convserve.training.commands", "Publish a checkpoint as TorchScript and ONNX."),
        "quantize": ("convserve.training.commands", "Publish an int8 version for CPUs."),
    },
    "TorchServe": {
        "torchserve": ("convserve.handlers.commands", "Serve the store with TorchServe."),
        "archive": ("convserve.handlers.commands", "Build a .mar for your own TorchServe."),
    },
}


def main(arguments: Sequence[str] | None = None) -> None:
    for variable in [name for name, value in os.environ.items() if name.startswith("CONVSERVE_") and not value]:
        del os.environ[variable]  # as Compose passes one that is not set
    app = App(
        name="convserve",
        help="Train a classifier on your own photos or recordings, then serve it. Each command has its own --help.",
        version=lambda: version("convserve"),
        default_parameter=Parameter(negative_iterable=(), negative_none=()),
        group_commands=Group("About"),
        group_parameters=Group.create_default_parameters("Main options"),
        result_action="return_value",
    )
    for place, (title, commands) in enumerate(COMMANDS.items()):
        section = Group(title, sort_key=place)
        for position, (name, (module, summary)) in enumerate(commands.items()):
            function = f"{module}:{name}{'_' * keyword.iskeyword(name)}"
            app.command(function, name=name, help=summary, group=section, sort_key=position)
    try:
        app(arguments)
    except BrokenPipeError:  # the reader, such as head, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (ConvserveError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

"""Which archives a server starts with, and what it says of those that it cannot serve as asked."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from convserve.cpus import cpu_budget
from convserve.errors import ConvserveError
from convserve.server.workers.supervisor import MOST_WORKERS

from .host import Host
from .unpacking import is_archive


def archives_in(mar: Path) -> dict[str, Path]:
    """Return, by name, all that --mar lets the server run. Nothing else can be registered."""
    if mar.is_file() or is_archive(mar):
        return {mar.absolute().name: mar.absolute()}
    return {path.name: path for path in sorted(mar.iterdir()) if not path.name.startswith(".") and is_archive(path)}


async def load_first(host: Host, mar: Path, start_workers: Callable[[], Awaitable[None]]) -> None:
    """An archive that was asked for by name must load. Of a whole folder, at least one must.

    The workers start while the handlers load, and by then know the archives' names, so early requests wait.
    """
    found, listed = archives_in(mar), host.config.to_load()
    wanted = [(None, file) for file in found] if listed is None else listed
    failures = []

    def fail(file: str, error: ConvserveError) -> None:
        failures.append(file)
        if listed is not None or len(failures) == len(wanted):
            raise ConvserveError(f"Cannot serve {file}: {error}")
        print(f"Not serving {file}: {error}", flush=True)

    _name_settings("--ts-config", host.config.not_honoured)
    workers = max(1, min(cpu_budget() // max(1, len(wanted)), MOST_WORKERS))
    models = []
    for name, file in wanted:
        try:
            if file not in found:
                raise ConvserveError(f"--ts-config lists it, and {mar} does not hold it.")
            models.append(await host.add(found[file], name, workers, {}))
        except ConvserveError as error:
            fail(file, error)
    await start_workers()
    for model in models:
        _name_settings(model.settings.file, model.settings.not_honoured)
        try:
            await model.crew.settle()
        except ConvserveError as error:
            fail(model.settings.file, error)
            await host.remove(model)
    await host.announce()


def _name_settings(place: str, settings: list[str]) -> None:
    if settings:
        print(f"Not honoured in {place}:", *settings, sep="\n  ", flush=True)

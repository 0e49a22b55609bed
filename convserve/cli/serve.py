from dataclasses import replace
from typing import Annotated

from cyclopts import Parameter

from convserve.server.platforms import platform_store
from convserve.server.settings import Settings
from convserve.server.workers import supervisor


def serve(*, settings: Annotated[Settings | None, Parameter(name="*")] = None) -> None:
    """Serve the store with the built-in server."""
    settings = settings or Settings()
    with platform_store(settings.store) as store:
        supervisor.run(replace(settings, store=store))

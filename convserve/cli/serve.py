from typing import Annotated

from cyclopts import Parameter

from convserve.server.settings import Settings
from convserve.server.workers import supervisor


def serve(*, settings: Annotated[Settings | None, Parameter(name="*")] = None) -> None:
    """Serve the store with the built-in server."""
    supervisor.run(settings or Settings())

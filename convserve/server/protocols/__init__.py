"""The APIs that the server speaks, each as a table of routes."""

from dataclasses import dataclass, field

from convserve.server.archives import Archives
from convserve.server.batcher import Batcher
from convserve.server.catalog import Catalog
from convserve.server.telemetry.metrics import Observer


@dataclass
class Service:
    """What a worker's routes act on."""

    catalog: Catalog
    batcher: Batcher
    observer: Observer
    is_draining: bool = False
    archives: Archives = field(default_factory=Archives)

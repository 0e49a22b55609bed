"""The store as a running server shows it: every version, less those unregistered since it started."""

from dataclasses import dataclass, field
from typing import NamedTuple

from convserve.errors import BundleError, ModelNotFoundError, VersionNotFoundError
from convserve.store.manifest import Bundle
from convserve.store.versions import Store


class Hosted(NamedTuple):
    """What workers know of the TorchServe archives that are registered under one name."""

    versions: tuple[str, ...]
    default: str
    is_ready: bool


@dataclass(frozen=True)
class Registry:
    location: str
    unregistered: frozenset[tuple[str, str]] = frozenset()
    last_served: tuple[tuple[str, str], ...] = ()
    """What a new worker falls back on while a default is damaged, so that it agrees with the others."""
    archives: dict[str, Hosted] = field(default_factory=dict)
    """An archive keeps its name, so these hide any model that the store gains under the same one."""

    @property
    def store(self) -> Store:
        return Store(self.location, outlast_outages=True)

    def versions(self, name: str) -> list[str]:
        if name in self.archives:
            return []
        return [version for version in self.store.versions(name) if (name, version) not in self.unregistered]

    def names(self) -> list[str]:
        touched = {name for name, _ in self.unregistered} | self.archives.keys()
        return [name for name in self.store.names() if name not in touched or self.versions(name)]

    def open(self, name: str, version: str | None = None) -> Bundle:
        if name in self.archives:
            raise ModelNotFoundError(f"{name} is a TorchServe archive, and only stored models have this route.")
        if not self.versions(name):
            raise ModelNotFoundError(f"Model not found: {name[:100]}")
        bundle = self.store.open(name, version)
        if (name, bundle.version) in self.unregistered:
            raise VersionNotFoundError.of(name, bundle.version)
        return bundle

    def has_default(self, name: str) -> bool:
        """A model that has only been published without promotion has none, and that is no fault."""
        return bool(self.versions(name)) and self.store.default(name).version is not None

    def earlier_defaults(self, name: str) -> list[str]:
        last_served = [version for served, version in self.last_served if served == name]
        return [*last_served, *self.store.earlier_defaults(name)]

    def has_dropped(self, bundle: Bundle) -> bool:
        """Say whether the version is gone, or another has taken its place. A failure to read it proves neither."""
        try:
            return self.open(bundle.name, bundle.version) != bundle
        except ModelNotFoundError:
            return self.store.is_present()
        except (BundleError, OSError):
            return False

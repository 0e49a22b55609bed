"""One row of a port's table of routes."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class Route:
    """The handler takes the port's state and the request.

    It returns a `Reply`, or a coroutine that does, or None if it has seen to it that `request.respond` is called.
    """

    methods: str  # separated by spaces; GET brings HEAD with it
    path: str  # with {parameters} and [optional parts]
    handler: Callable[[Any, Any], Any]
    summary: str = ""  # a route that has one appears in the OpenAPI document
    takes: str = ""  # the schema of the body, by its name in that document
    gives: str = "Object"
    options: str = ""  # the names that a query string may hold, separated by spaces
    is_open: bool = False  # It needs no key, passes over any query string, and is logged only if it fails.

    def __post_init__(self) -> None:
        expression = self.path.replace(".", r"\.").replace("[", "(?:").replace("]", ")?")
        self.pattern = re.compile(re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", expression))
        self.allowed = self.methods.replace("GET", "GET HEAD").split()

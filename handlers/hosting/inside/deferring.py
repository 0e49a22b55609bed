"""Puts off four imports until they are used. They take most of a handler's start-up, and most handlers never use them.

Only the modules named here get a stand-in. A handler's own imports are always real.
"""

import builtins
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any


class Deferred:
    """It is made when an attribute is first read."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = cache(make)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_make")(), name)


def _integrated_gradients(model: object) -> Deferred:
    return Deferred(lambda: import_module("captum.attr").IntegratedGradients(model))


def _is_compile_supported(device_type: str) -> Any:
    return import_module("torch._dynamo.utils").is_compile_supported(device_type)


STAND_INS = {
    ("ts.protocol.otf_message_handler", "torch"): Deferred(lambda: import_module("torch")),
    ("ts.torch_handler.base_handler", "onnxruntime"): Deferred(lambda: import_module("onnxruntime")),
    ("ts.torch_handler.vision_handler", "captum.attr"): SimpleNamespace(IntegratedGradients=_integrated_gradients),
    ("torchvision.ops.roi_align", "torch._dynamo.utils"): SimpleNamespace(is_compile_supported=_is_compile_supported),
}
"""By the module that imports, and the module that it asks for."""


@contextmanager
def deferring_imports() -> Iterator[None]:
    real_import = builtins.__import__

    def import_or_defer(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        stand_in = STAND_INS.get((globals.get("__name__", ""), name)) if isinstance(globals, dict) else None
        if stand_in and all(hasattr(stand_in, wanted) for wanted in fromlist or ()):
            return stand_in
        return real_import(name, globals, locals, fromlist, level)

    builtins.__import__ = import_or_defer
    try:
        yield
    finally:
        if builtins.__import__ is import_or_defer:  # A handler may have put its own hook on top.
            builtins.__import__ = real_import

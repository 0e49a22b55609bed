"""Keeping the libraries' advice, which is meant for a model's author, from the user."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_logged_advice() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)

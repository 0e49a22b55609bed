from .base import Handler


class VectorHandler(Handler):
    """Serves a model that takes signals: JSON, CSV or .npy."""

    kind = "signal"

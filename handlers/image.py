from .base import Handler


class ImageHandler(Handler):
    """Serves a model that takes images: files, base64 or pixel arrays."""

    kind = "image"

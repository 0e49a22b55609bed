"""How well a model does, as figures, pictures and a page."""

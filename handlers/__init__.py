"""TorchServe handlers, .mar packaging, and a launcher for the real TorchServe."""

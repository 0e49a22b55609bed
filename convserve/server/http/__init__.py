"""The HTTP transport. It knows nothing of models."""

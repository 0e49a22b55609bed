"""Bytes, files, folders and URIs to items. Nothing here knows of tensors."""

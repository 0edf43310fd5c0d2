"""Tensors and requests, to and from the bytes on the wire."""

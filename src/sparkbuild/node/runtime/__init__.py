"""Mounted at /sparkbuild in a server's container, so that it works with any image."""

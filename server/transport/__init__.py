"""Flower's stream, behind a `Grid`."""

"""A device: it computes a gradient, quantizes it and replies."""

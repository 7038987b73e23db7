"""The Flower strategy, the round loop and the run folder."""

"""What every part shares: the scenario, the records that cross boundaries, the cost model, the codecs."""

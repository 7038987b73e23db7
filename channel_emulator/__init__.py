"""Radio channels, and the ledger of time and energy."""

"""The plan, the noise, the private step and the ledger."""

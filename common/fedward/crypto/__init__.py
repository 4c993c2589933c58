"""Identities, encrypted sums, sealed messages and patient alignment."""

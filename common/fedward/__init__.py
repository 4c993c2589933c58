"""The fedward library: studies, data, models, privacy and encryption. It knows no network."""

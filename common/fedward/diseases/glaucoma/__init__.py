"""Glaucoma: the preset and a synthetic cohort."""

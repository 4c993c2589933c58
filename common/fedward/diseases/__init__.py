"""Presets, label rules, codes and synthetic cohorts. Nothing else names a disease."""

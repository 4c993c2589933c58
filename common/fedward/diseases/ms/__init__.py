"""Multiple sclerosis: the preset, the label rule, drug codes and a synthetic cohort."""

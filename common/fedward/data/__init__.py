"""From a site's files to the samples that a model reads."""

"""The clinic's model: a vertical study's second model, fitted with no noise. It is never in one place, nor public."""

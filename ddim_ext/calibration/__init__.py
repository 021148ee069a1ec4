"""Fitting a sampler to one checkpoint."""

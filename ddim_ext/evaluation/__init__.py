"""Measuring samplers: features and their scores, likelihood, and sweeps."""

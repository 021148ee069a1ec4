"""Schedulers that follow diffusers' contract."""

"""Checkpoints as denoisers: loading, identity, codecs, and running a plan on a network."""

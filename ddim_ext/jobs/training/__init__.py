"""The training loop, and the objectives that share it."""

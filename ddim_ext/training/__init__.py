"""The training loop, and the methods that share it: one file each."""

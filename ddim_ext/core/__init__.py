"""The mathematics: tensors only, no diffusers, no I/O."""

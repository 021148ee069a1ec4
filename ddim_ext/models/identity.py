"""What identifies a model's weights."""

import hashlib

import torch

# Rounded to one of these, weights have the same fingerprint whichever precision they were loaded in.
HALF_DTYPES = (torch.bfloat16, torch.float16)


def fingerprint(model: torch.nn.Module, dtype: torch.dtype = torch.float32) -> str:
    """Identifies the weights, as rounded to `dtype`."""
    digest = hashlib.sha256()
    for _, weight in sorted(model.named_parameters()):
        digest.update(weight.detach().to("cpu", dtype).flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]

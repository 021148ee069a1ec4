"""`ddim-ext push`: a folder to the Hub."""

from ddim_ext.hub import PushResult, push_folder
from ddim_ext.options import PushOptions, job


@job(PushOptions)
def push(options: PushOptions) -> PushResult:
    """Upload the folder's pipeline or calibration, and its card, in one commit."""
    return push_folder(options.folder, options.repo_id, options.private)

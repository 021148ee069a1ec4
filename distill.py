"""Distill a checkpoint: `accelerate launch distill.py --help`."""

import sys

from ddim_ext.cli import main

if __name__ == "__main__":
    main(["distill", *sys.argv[1:]])

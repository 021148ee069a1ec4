"""One user task each. Every job is a Python function and a `ddim-ext` command."""

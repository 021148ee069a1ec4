"""A model set up from a job's options: `opening.open_sampler` chooses the kind."""

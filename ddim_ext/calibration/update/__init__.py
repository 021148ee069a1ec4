"""The update of a calibrated sampler, in three parts that are each fitted by least squares."""

"""Features of image sets, and the scores that compare them."""

"""Images as people keep them: their files, splits, labels and pixels. `sources.open_images` is the way in."""

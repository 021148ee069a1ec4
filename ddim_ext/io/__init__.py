"""Pixels, run folders, resumable shards, reports and cards."""

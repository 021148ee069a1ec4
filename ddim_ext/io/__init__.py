"""Data sets, run folders, resumable shards, reports and cards."""

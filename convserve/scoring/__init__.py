"""Batch jobs: sources -> chunks -> a scorer in each worker -> the journal -> the output."""

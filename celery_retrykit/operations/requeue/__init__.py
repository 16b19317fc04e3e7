"""Requeueing and discarding failed jobs: one at a time, in batches, or automatically."""

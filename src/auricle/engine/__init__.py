"""Runs jobs of tokens and audio windows in batches, within the memory plan."""

"""Turning chains of thought into training data that looks back (the paper's DVR)."""

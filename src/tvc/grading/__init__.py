"""Deciding whether a response is right, and what a set of verdicts shows."""

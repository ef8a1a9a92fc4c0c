"""A model on another server, behind the same `Engine` protocol."""

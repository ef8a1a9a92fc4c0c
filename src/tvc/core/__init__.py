"""Plain data and text rules. Nothing here imports torch."""

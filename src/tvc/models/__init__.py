"""Model families, and the layout of a trace as a context."""

"""`Model`, and the look-back loop."""

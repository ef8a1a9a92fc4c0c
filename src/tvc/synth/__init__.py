"""Drawn problems with exact answers and worked traces, for running the pipeline without a teacher."""

"""Asking a teacher, and keeping the chains that reach the right answer."""

"""Continuing contexts: the protocol, and the local engine that batches them."""

"""Seeing a model forget its image: removal, attention, and dependence."""

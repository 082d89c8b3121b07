"""Measurements in, and a cluster whose constants fit them out."""

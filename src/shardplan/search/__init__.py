"""Candidates, their bounds, the baselines, and the cuts between stages."""

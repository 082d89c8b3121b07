"""Prices a graph into tables, searches candidates, and returns a `Plan`."""

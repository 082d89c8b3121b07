"""Tensors, operators and edges: building, checking and analysing a graph."""

"""A request's structure, which is the same on every mesh: kinds, lifetimes and stages."""

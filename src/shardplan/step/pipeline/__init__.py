"""A step in pipeline stages: where it is cut, and how micro-batches pass through them."""

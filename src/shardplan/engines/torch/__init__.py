"""Plans run on PyTorch: DTensors at the edges, and plain kernels on shards between them."""

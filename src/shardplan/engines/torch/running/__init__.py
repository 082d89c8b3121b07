"""Running the lowered graphs: under autograd, in micro-batches, or in a pipeline."""

"""For each `model_type`, a mapping from its config's keys to a description of the model."""

"""transformers' `Trainer`, on a plan."""

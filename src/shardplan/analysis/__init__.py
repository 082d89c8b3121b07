"""What else a plan could have chosen, and its request over ranges of settings."""

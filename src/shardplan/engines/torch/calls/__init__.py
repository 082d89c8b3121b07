"""The ways that a module is called, each traced and paired with the plan."""

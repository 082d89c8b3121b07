"""A request in, a result out: plans, estimates and replanning."""

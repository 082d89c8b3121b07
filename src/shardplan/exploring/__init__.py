"""What-ifs: plan again with something changed, once or over a range."""

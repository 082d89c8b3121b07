"""Settings that launch a plan's nearest recipe in a framework that takes only whole recipes."""

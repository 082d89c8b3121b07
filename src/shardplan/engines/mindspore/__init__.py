"""Apply a plan to a MindSpore net, or write it as MindSpore's operator strategy file."""

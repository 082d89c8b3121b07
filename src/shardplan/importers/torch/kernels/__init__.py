"""The parts of transformers' models that engines run as one kernel, traced as one operator."""

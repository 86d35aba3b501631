"""The rule language, the e-graph on egglog, and saturation."""

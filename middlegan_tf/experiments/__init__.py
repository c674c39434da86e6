"""The paper's experiments, on top of `adapt`."""

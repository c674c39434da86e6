"""Labellers: from a source and a target to class probabilities for the target."""

"""Domains, their readers and the pipelines that feed training."""

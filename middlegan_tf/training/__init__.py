"""The trainer, optimizers and distribution."""

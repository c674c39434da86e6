"""The MiddleGAN model, its networks and its callbacks."""

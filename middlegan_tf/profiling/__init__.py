"""What the data implies: the image kind, the admissible augmentations and a feature extractor."""

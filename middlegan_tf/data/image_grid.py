"""Grids of images, for TensorBoard, the report and notebooks."""

import numpy as np
from PIL import Image

from middlegan_tf.data import pixels


def grid(images: np.ndarray, columns: int, gap: int = 1) -> Image.Image:
    """Grey or RGB images, as uint8 or as floats in [-1, 1], laid out in rows on white."""
    images = images if images.dtype == np.uint8 else pixels.unscale(images).numpy()
    row_count = -(-len(images) // columns)
    padded = np.pad(images, ((0, row_count * columns - len(images)), (0, gap), (0, gap), (0, 0)), constant_values=255)
    _, height, width, channels = padded.shape
    mosaic = padded.reshape(row_count, columns, height, width, channels).swapaxes(1, 2)
    mosaic = mosaic.reshape(row_count * height, columns * width, channels)
    return Image.fromarray(np.repeat(mosaic, 3 // channels, -1))

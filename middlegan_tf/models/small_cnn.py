"""The convolutional network that is trained from scratch on small images."""

import keras
from keras import layers

from middlegan_tf.models.convolutions import Conv2D
from middlegan_tf.models.layers import FusedBatchNormalization
from middlegan_tf.utils import runtime


def build_small_cnn(
    image_size: int, channel_count: int, num_classes: int, seed: int, policy: str | None = None
) -> keras.Model:
    """Five convolutions, from images to logits. The dtype `policy` is by default the precision of training."""
    policy = policy or runtime.get_precision()
    images = x = keras.Input((image_size, image_size, channel_count))
    with runtime.seed_initializers(seed):
        for filters, kernel_size, stride in ((32, 5, 2), (64, 3, 1), (64, 3, 2), (128, 3, 1), (128, 3, 2)):
            x = Conv2D(filters, kernel_size, stride, "same", use_bias=False, dtype=policy)(x)
            x = layers.ReLU(dtype=policy)(FusedBatchNormalization(momentum=0.9, dtype=policy)(x))
        features = layers.GlobalAveragePooling2D(dtype="float32")(x)
        return keras.Model(images, layers.Dense(num_classes, dtype="float32", name="logits")(features))

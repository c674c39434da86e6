import numpy as np
import pytest
import tensorflow as tf

from middlegan_tf.gan.preprocessing import match_image_shape


@pytest.mark.parametrize("input_size", [(28, 28), (5, 5), (37, 6), (8, 12)])
def test_resizing_under_xla_matches_antialiased_resize(input_size):
    images = tf.random.stateless_normal((2, *input_size, 3), (0, 0))
    signature = [tf.TensorSpec((None, None, None, 3))]
    resize = tf.function(lambda batch: match_image_shape(batch, (8, 12, 3)), signature, jit_compile=True)
    np.testing.assert_allclose(resize(images), tf.image.resize(images, (8, 12), antialias=True), atol=1e-5)

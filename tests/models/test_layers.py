import keras
import numpy as np
import pytest
import tensorflow as tf

from middlegan_tf.models import convolutions
from middlegan_tf.models.convolutions import Conv2D, Conv2DTranspose, LineConvolution, PaddedConvolution
from middlegan_tf.models.layers import FusedBatchNormalization, LeakyReLU


@pytest.mark.parametrize(
    ("optimized", "reference", "options"),
    [
        (FusedBatchNormalization, keras.layers.BatchNormalization, {"momentum": 0.5}),
        (FusedBatchNormalization, keras.layers.BatchNormalization, {"scale": False}),
        (LineConvolution, keras.layers.Conv2D, {"filters": 6, "kernel_size": (5, 1), "padding": "same"}),
        (LineConvolution, keras.layers.Conv2D, {"filters": 6, "kernel_size": (1, 7), "padding": "same"}),
        (PaddedConvolution, keras.layers.Conv2D, {"filters": 6, "kernel_size": (5, 3), "padding": "same"}),
        (LeakyReLU, keras.layers.LeakyReLU, {"negative_slope": 0.2}),
        *(
            (optimized, reference, {"filters": 6, "kernel_size": size, "strides": strides, "padding": padding})
            for optimized, reference in ((Conv2D, keras.layers.Conv2D), (Conv2DTranspose, keras.layers.Conv2DTranspose))
            for size, strides, padding in (
                (1, 1, "same"),
                (1, 2, "same"),
                (4, 2, "same"),
                (3, 2, "valid"),
                ((1, 7), 1, "same"),
                ((3, 2), (1, 2), "same"),
            )
        ),
    ],
)
@pytest.mark.parametrize("training", [True, False])
def test_an_optimized_layer_matches_the_keras_layer(optimized, reference, options, training, monkeypatch):
    # Only bfloat16 selects im2col, and its rounding would hide a small error.
    monkeypatch.setattr(convolutions, "_is_im2col_faster", lambda *_: True)
    inputs = tf.random.stateless_normal((2, 3, 4, 5), (0, 0)) * 2 + 1

    def compute_results(layer):
        layer.build(inputs.shape)
        generator = np.random.default_rng(0)
        layer.set_weights([generator.uniform(0.1, 1, weights.shape) for weights in layer.weights])
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = layer(inputs, training=training)
            loss = tf.reduce_sum(outputs * tf.random.stateless_normal(outputs.shape, (1, 0)))
        return [outputs, *tape.gradient(loss, [inputs, *layer.trainable_weights]), *layer.get_weights()]

    for value, expected in zip(
        compute_results(optimized(**options)), compute_results(reference(**options)), strict=True
    ):
        np.testing.assert_allclose(value, expected, atol=1e-4)


def test_the_im2col_convolution_runs_in_bfloat16_for_any_batch_size():
    optimized, reference = (
        Conv2D(16, 3, padding="same", dtype="mixed_bfloat16"),
        keras.layers.Conv2D(16, 3, padding="same"),
    )
    inputs = tf.random.stateless_normal((2, 3, 4, 5), (0, 0))
    expected = reference(inputs)
    optimized.build(inputs.shape)
    optimized.set_weights(reference.get_weights())
    traced = tf.function(optimized).get_concrete_function(tf.TensorSpec((None, 3, 4, 5)))
    assert "Conv2D" not in {operation.type for operation in traced.graph.get_operations()}
    np.testing.assert_allclose(tf.cast(traced(inputs), tf.float32), expected, atol=0.03)

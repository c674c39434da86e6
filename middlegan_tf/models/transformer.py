"""The layers of a pre-norm transformer encoder, for pretrained weights. Every weight starts at zero.

On a CPU they are faster to build and to run than keras-hub's. Sizes follow from the input, which has the shape
(batch, tokens, width).
"""

from typing import Any

import keras
import tensorflow as tf
from keras import ops

HEAD_WIDTH, MLP_EXPANSION, NORM_EPSILON = 64, 4, 1e-6


@keras.saving.register_keras_serializable(package="middlegan")
class PositionEmbedding(keras.Layer):
    """Adds a learned vector to each token."""

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.embeddings = self.add_weight(input_shape[1:], "zeros")

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        return ops.add(tokens, self.embeddings)


class _Projection(keras.Layer):
    """`Dense` as one product of matrices. The reshape stops oneDNN from fusing the bias, which is slower on AVX2."""

    def __init__(self, input_width: int, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kernel, self.bias = self.add_weight((input_width, width), "zeros"), self.add_weight((width,), "zeros")

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        rows = ops.matmul(tf.reshape(tokens, (-1, tokens.shape[2])), self.kernel)
        return ops.add(tf.reshape(rows, (-1, tokens.shape[1], rows.shape[1])), self.bias)


class _LayerNorm(keras.Layer):
    """`LayerNormalization` in fewer passes over the tokens."""

    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.gamma, self.beta = (self.add_weight((width,), "zeros", autocast=False) for _ in range(2))

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        values = tf.cast(tokens, tf.float32)
        centred = values - tf.reduce_mean(values, -1, keepdims=True)
        normalized = centred * tf.math.rsqrt(tf.reduce_mean(tf.square(centred), -1, keepdims=True) + NORM_EPSILON)
        return tf.cast(normalized * self.gamma + self.beta, tokens.dtype)


class _AttentionBlock(keras.Layer):
    """Multi-head attention, and a residual MLP."""

    def build(self, input_shape: tuple[int, ...]) -> None:
        width, policy = input_shape[-1], self.dtype_policy
        self.query, self.key, self.value, self.combine = (_Projection(width, width, dtype=policy) for _ in range(4))
        self.mlp_norm = _LayerNorm(width, dtype=policy)
        self.expand = _Projection(width, MLP_EXPANSION * width, dtype=policy)
        self.contract = _Projection(MLP_EXPANSION * width, width, dtype=policy)

    def _apply_attention(self, queries: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
        query, key, value = map(_split_heads, (self.query(queries), self.key(tokens), self.value(tokens)))
        heads = tf.nn.softmax(tf.matmul(query * HEAD_WIDTH**-0.5, key, transpose_b=True)) @ value
        return self.combine(tf.reshape(tf.transpose(heads, (0, 2, 1, 3)), (-1, *queries.shape[1:])))

    def _apply_mlp(self, tokens: tf.Tensor) -> tf.Tensor:
        return tokens + self.contract(tf.nn.gelu(self.expand(self.mlp_norm(tokens)), approximate=True))


@keras.saving.register_keras_serializable(package="middlegan")
class EncoderBlock(_AttentionBlock):
    """Residual self-attention, and a residual MLP."""

    def build(self, input_shape: tuple[int, ...]) -> None:
        super().build(input_shape)
        self.attention_norm = _LayerNorm(input_shape[-1], dtype=self.dtype_policy)

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        normalized = self.attention_norm(tokens)
        return self._apply_mlp(tokens + self._apply_attention(normalized, normalized))

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape


@keras.saving.register_keras_serializable(package="middlegan")
class AttentionPooling(_AttentionBlock):
    """One vector per sequence, from attention by the learned query `probe`."""

    def build(self, input_shape: tuple[int, ...]) -> None:
        super().build(input_shape)
        self.probe = self.add_weight((1, 1, input_shape[-1]), "zeros")

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        return self._apply_mlp(self._apply_attention(tf.zeros_like(tokens[:, :1]) + self.probe, tokens))[:, 0]

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape[0], input_shape[-1]


def _split_heads(tokens: tf.Tensor) -> tf.Tensor:
    """Reshape to (batch, heads, tokens, `HEAD_WIDTH`)."""
    _, token_count, width = tokens.shape
    return tf.transpose(tf.reshape(tokens, (-1, token_count, width // HEAD_WIDTH, HEAD_WIDTH)), (0, 2, 1, 3))

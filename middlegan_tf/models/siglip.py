"""SigLIP (Zhai et al., 2023): a vision encoder, and a text encoder that embeds prompts in the same space."""

import dataclasses
import string
from collections.abc import Callable, Sequence
from pathlib import Path

import keras
import numpy as np
import safetensors
import sentencepiece
import tensorflow as tf

from middlegan_tf.errors import InputError
from middlegan_tf.models.backbone import BackboneSpec
from middlegan_tf.models.pretrained import Pretrained
from middlegan_tf.models.transformer import NORM_EPSILON, AttentionPooling, EncoderBlock, PositionEmbedding

WEIGHTS = Pretrained(
    "google/siglip-base-patch16-224", "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed", ("model.safetensors", "spiece.model")
)
# From the checkpoint's config.json.
WIDTH, BLOCK_COUNT, PATCH_SIZE, PRETRAINED_GRID_SIDE, SEQUENCE_LENGTH = 768, 12, 16, 14, 64
# 13 by 13 patches, which cost as much as DINOv2-base at its default size.
IMAGE_SIZE = 208
# For images of at most this side. Features have a cosine of 0.9 with those at the pretrained 224, and 0.75 at 128.
LOW_RESOLUTION_SIZE = 160
PROMPT_BATCH_SIZE = 16


@dataclasses.dataclass(frozen=True)
class _Checkpoint:
    """The tensors of a safetensors file under `prefix`, which are in PyTorch's layout."""

    file: Path
    prefix: str

    def read_tensor(self, name: str) -> np.ndarray:
        with safetensors.safe_open(self.file, "np") as tensors:
            return tensors.get_tensor(f"{self.prefix}.{name}")

    def load_layers(self, layers: dict[str, keras.Layer]) -> None:
        for name, layer in layers.items():
            _set_linear_weights(layer, self.read_tensor(f"{name}.weight"), self.read_tensor(f"{name}.bias"))

    def apply_encoder(
        self, tokens: keras.KerasTensor, positions: np.ndarray, norm_name: str, dtype: str
    ) -> keras.KerasTensor:
        """Apply the position embeddings `positions`, the blocks, and the final layer norm `norm_name`."""
        embedding = PositionEmbedding(dtype=dtype)
        tokens = embedding(tokens)
        embedding.set_weights([positions])
        for index in range(BLOCK_COUNT):
            block = EncoderBlock(dtype=dtype)
            tokens = block(tokens)
            layers = {
                "layer_norm1": block.attention_norm,
                "self_attn.q_proj": block.query,
                "self_attn.k_proj": block.key,
                "self_attn.v_proj": block.value,
                "self_attn.out_proj": block.combine,
                "layer_norm2": block.mlp_norm,
                "mlp.fc1": block.expand,
                "mlp.fc2": block.contract,
            }
            self.load_layers({f"encoder.layers.{index}.{name}": layer for name, layer in layers.items()})
        norm = keras.layers.LayerNormalization(epsilon=NORM_EPSILON, dtype=dtype)
        tokens = norm(tokens)
        self.load_layers({norm_name: norm})
        return tokens


def _set_linear_weights(layer: keras.Layer, weight: np.ndarray, bias: np.ndarray) -> None:
    """Set a dense layer, or a layer norm, whose `weight` is a vector."""
    layer.set_weights([tf.transpose(weight), bias])


def load_vision_encoder(weights_file: Path, image_size: int, dtype: str) -> keras.Model:
    """A model from images in [-1, 1] to embeddings."""
    checkpoint, images = _Checkpoint(weights_file, "vision_model"), keras.Input((image_size, image_size, 3))
    patch_embedding = keras.layers.Conv2D(WIDTH, PATCH_SIZE, PATCH_SIZE, kernel_initializer="zeros", dtype=dtype)
    tokens = keras.layers.Reshape((-1, WIDTH), dtype=dtype)(patch_embedding(images))
    kernel, bias = (checkpoint.read_tensor(f"embeddings.patch_embedding.{name}") for name in ("weight", "bias"))
    patch_embedding.set_weights([kernel.transpose(2, 3, 1, 0), bias])
    # Four positions have ten times the norm of the others. Interpolation would spread them over their neighbours.
    grid = checkpoint.read_tensor("embeddings.position_embedding.weight").reshape(PRETRAINED_GRID_SIDE, -1, WIDTH)
    positions = tf.image.resize(grid, (image_size // PATCH_SIZE,) * 2, "nearest").numpy().reshape(-1, WIDTH)
    head = AttentionPooling(dtype=dtype)
    embeddings = head(checkpoint.apply_encoder(tokens, positions, "post_layernorm", dtype))
    checkpoint.load_layers(
        {
            "head.attention.out_proj": head.combine,
            "head.layernorm": head.mlp_norm,
            "head.mlp.fc1": head.expand,
            "head.mlp.fc2": head.contract,
        }
    )
    head.probe.assign(checkpoint.read_tensor("head.probe"))
    weights, biases = (
        np.split(checkpoint.read_tensor(f"head.attention.in_proj_{name}"), 3) for name in ("weight", "bias")
    )
    for projection, weight, bias in zip((head.query, head.key, head.value), weights, biases, strict=True):
        _set_linear_weights(projection, weight, bias)
    return keras.Model(images, embeddings)


def tokenize_prompts(prompts: Sequence[str]) -> np.ndarray:
    """Token ids as in pretraining: in lower case, without punctuation, and padded with the end token."""
    tokenizer = sentencepiece.SentencePieceProcessor(str(WEIGHTS.get_directory() / "spiece.model"))
    token_ids = np.full((len(prompts), SEQUENCE_LENGTH), tokenizer.eos_id(), np.int32)
    for row, prompt in zip(token_ids, prompts, strict=True):
        words = prompt.lower().translate(str.maketrans("", "", string.punctuation)).split()
        ids = tokenizer.encode(" ".join(words))[: SEQUENCE_LENGTH - 1]
        row[: len(ids)] = ids
    return token_ids


def load_text_encoder() -> Callable[[Sequence[str]], np.ndarray]:
    """A function from prompts to float32 embeddings."""
    checkpoint = _Checkpoint(WEIGHTS.get_directory() / "model.safetensors", "text_model")
    vocabulary, positions = (
        checkpoint.read_tensor(f"embeddings.{name}_embedding.weight") for name in ("token", "position")
    )
    tokens, head = keras.Input((SEQUENCE_LENGTH, WIDTH)), keras.layers.Dense(WIDTH, dtype="float32")
    encoder = keras.Model(
        tokens, head(checkpoint.apply_encoder(tokens, positions, "final_layer_norm", "float32")[:, -1])
    )
    checkpoint.load_layers({"head": head})

    def embed_prompts(prompts: Sequence[str]) -> np.ndarray:
        batches = np.array_split(tokenize_prompts(prompts), len(prompts) // PROMPT_BATCH_SIZE + 1)
        return np.concatenate([encoder(vocabulary[batch]) for batch in batches])

    return embed_prompts


def _build(images: keras.KerasTensor, weights_file: Path | None, dtype: str) -> keras.KerasTensor:
    if not weights_file or weights_file.suffix != ".safetensors":
        raise InputError(
            "SigLIP's weights should be its pinned ones, or a .safetensors file with the same tensors. "
            f"Received {weights_file or 'random weights'}."
        )
    embedding = load_vision_encoder(weights_file, images.shape[1], dtype)(images)
    return keras.layers.Identity(name="image_embedding")(embedding)


SIGLIP_BASE = BackboneSpec(
    name="siglip-base",
    build=_build,
    feature_layers={"image_embedding": WIDTH},
    image_size=IMAGE_SIZE,
    weights=WEIGHTS,
    min_image_size=2 * PATCH_SIZE,
    select_low_resolution_size=lambda side: min(side, IMAGE_SIZE),
    select_network_size=lambda side: LOW_RESOLUTION_SIZE if side <= LOW_RESOLUTION_SIZE else IMAGE_SIZE,
    load_text_encoder=load_text_encoder,
)

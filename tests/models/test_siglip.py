"""The expected values are those of `SiglipModel` and its tokenizer in transformers 5.27.1, on PyTorch."""

import numpy as np

from middlegan_tf.models import siglip

PROMPTS = ["A photo of a Desk-Lamp.", "a photo of a dog."]


def test_image_embedding_matches_the_reference():
    rows, columns = np.mgrid[:224, :224]
    image = np.stack([np.sin(columns / 9), np.cos(rows / 13), np.sin((columns + rows) / 21)], -1).astype(np.float32)
    encoder = siglip.load_vision_encoder(siglip.WEIGHTS.get_directory() / "model.safetensors", 224, "float32")
    embedding = encoder(np.stack([image, image])).numpy()[0]
    np.testing.assert_allclose(embedding[:6], [0.141315, -0.448011, 0.149390, 0.187445, 0.124421, -0.100219], atol=1e-4)
    np.testing.assert_allclose(np.linalg.norm(embedding), 16.193588, atol=1e-3)


def test_token_ids_match_the_reference_and_end_with_the_end_token():
    token_ids = siglip.tokenize_prompts([PROMPTS[0], "dog " * 100])
    assert token_ids[0].tolist() == [262, 266, 1304, 267, 262, 266, 3465, 4845, 388] + [1] * 55
    assert token_ids[1].tolist() == [1571] * 63 + [1]


def test_text_embeddings_match_the_reference():
    embeddings = siglip.load_text_encoder()(PROMPTS)
    expected = [[0.065711, 0.002736, -0.911494, 0.085381], [0.233648, -0.220478, 0.218191, -0.797765]]
    np.testing.assert_allclose(embeddings[:, :4], expected, atol=1e-4)
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), [22.003736, 23.462065], atol=1e-3)

"""Zero-shot classification (Radford et al., 2021): class embeddings from a backbone's text encoder."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
from scipy import optimize, special
from sklearn.preprocessing import normalize

from middlegan_tf.data.class_descriptions import group_descriptions
from middlegan_tf.data.pipeline import compute_balancing_weights
from middlegan_tf.models.feature_cache import embed_prompts
from middlegan_tf.profiling.feature_extractors import BackboneFeatureExtractor

PROMPT_TEMPLATE = "a photo of a {}."
# The scale that SigLIP learned for its cosines. Maximum likelihood is unbounded on a source without errors.
MAX_LOGIT_SCALE = 117.0


def create_prompts(class_names: Sequence[str], descriptions: Iterable[tuple[str, str]] = ()) -> list[list[str]] | None:
    """Each class's descriptions, or else a prompt with its name. `None` if no word tells two classes apart."""
    groups = group_descriptions(descriptions, class_names)
    phrases = [" ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))) for name in class_names]
    # A word has two or more letters, so names such as `0`, `class_a` and `n01440764` all have the same words.
    word_sets = {frozenset(re.findall(r"[^\W\d]{2,}", phrase.lower())) for phrase in phrases}
    if len(word_sets) == 1 and not any(groups):
        return None
    return [group or [PROMPT_TEMPLATE.format(phrase)] for group, phrase in zip(groups, phrases, strict=True)]


def compute_zero_shot_kernel(extractor: BackboneFeatureExtractor, prompts: list[list[str]]) -> np.ndarray | None:
    """The matrix from `extractor`'s features to their cosine with each class, or `None` without a text encoder."""
    layer_count, blocks, has_text_encoder = len(extractor.layer_widths), [], False
    for backbone in extractor.backbones:
        block = np.zeros((sum(extractor.list_layer_widths(backbone)), len(prompts)), np.float32)
        if backbone.has_text_encoder:
            embeddings = normalize(embed_prompts(backbone, [prompt for group in prompts for prompt in group]))
            groups = np.split(embeddings, np.cumsum([len(group) for group in prompts])[:-1])
            block, has_text_encoder = normalize([group.mean(0) for group in groups]).T, True
        blocks.append(block)
    # Each layer's part of a feature vector has the length 1 / sqrt(layer_count).
    return (np.concatenate(blocks) * layer_count**0.5).astype(np.float32) if has_text_encoder else None


def fit_logit_scale(cosines: np.ndarray, labels: np.ndarray) -> float:
    """Temperature scaling (Guo et al., 2017) on the source. The scale is near 0 where `cosines` predict no labels."""
    weights, rows = compute_balancing_weights(labels), np.arange(len(labels))

    def compute_loss(scale: float) -> float:
        return float(-weights @ special.log_softmax(scale * cosines, 1)[rows, labels])

    return float(optimize.minimize_scalar(compute_loss, bounds=(0, MAX_LOGIT_SCALE), method="bounded").x)

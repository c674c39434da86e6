"""Self-training of a linear classifier on fixed, unit-length features."""

import dataclasses

import numpy as np
from scipy import sparse, stats
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from middlegan_tf.data.labels import compute_class_means
from middlegan_tf.data.pipeline import compute_balancing_weights
from middlegan_tf.labelling.neighbour_graph import build_neighbour_graph
from middlegan_tf.labelling.zero_shot import fit_logit_scale
from middlegan_tf.models.ridge import LinearProbe, fit_ridge_probe

ROUND_COUNT = 6
# An edge's weight is this power of its cosine, so that distant neighbours do not outvote an image of a rare class.
NEIGHBOUR_COUNT, EDGE_EXPONENT = 6, 5
# The weight of the neighbours in label propagation (Zhou et al., 2004), and its number of iterations.
PROPAGATION_WEIGHT, PROPAGATION_STEP_COUNT = 0.8, 10
# Propagation has its full weight from this chance-corrected fraction of source edges within a class.
PURITY_THRESHOLD = 0.7
# Distribution alignment (Berthelot et al., 2020), weakened by this exponent, since few targets are balanced.
ALIGNMENT_EXPONENT = 0.25
# A class's target images have half the weight of its source images when their confidences sum to this.
PSEUDO_COUNT = 2
# From this domain gap, between 0 and 1, the result is the adapted classifier alone.
DOMAIN_GAP_THRESHOLD = 2 / 3


@dataclasses.dataclass(frozen=True, eq=False)
class SelfTrainingResult:
    """
    Attributes:
        probe: The classifier for any target image.
        probabilities: Those of the images that it was fitted to, after label propagation.
        adaptation_weight: The weight of the adapted logits in `probe`. The source-only logits have the rest.
    """

    probe: LinearProbe
    probabilities: np.ndarray
    adaptation_weight: float


def self_train(
    source: np.ndarray,
    labels: np.ndarray,
    target: np.ndarray,
    class_count: int,
    zero_shot_kernel: np.ndarray | None = None,
    full_class_counts: np.ndarray | None = None,
) -> SelfTrainingResult:
    """Fit a ridge probe to the source, then refit it to its own propagated pseudo-labels for `target`.

    `zero_shot_kernel` maps features to their cosine with each class's text. Its logits are added to every probe's, at
    the scale that best predicts the source's labels. `full_class_counts` are those of the domain that `source` is a
    sample of.
    """
    class_counts = np.bincount(labels, minlength=class_count)
    class_means = compute_class_means(source, labels, class_count)
    source_mean = class_means[class_counts > 0].mean(0)
    source, target = source - source_mean, target - source_mean
    text_kernel = np.zeros((source.shape[1], class_count), np.float32)
    if zero_shot_kernel is not None:
        text_kernel = fit_logit_scale(source @ zero_shot_kernel, labels) * zero_shot_kernel

    def fit_probe(features: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None) -> LinearProbe:
        probe = fit_ridge_probe(features, labels, class_count, weights)
        return LinearProbe(probe.kernel + text_kernel, probe.bias)

    source_only = fit_probe(source, labels)
    probabilities = source_only(target)
    domain_gap = _estimate_domain_gap(source, class_counts, target, probabilities.argmax(1))
    # Relative to a source with the same class fractions, or a skew would be mistaken for a shift.
    shift = target.mean(0) - probabilities.mean(0) @ (class_means - source_mean)
    aligned_target = target - shift
    graph, features = (
        build_neighbour_graph(aligned_target, NEIGHBOUR_COUNT, EDGE_EXPONENT),
        np.concatenate([source, aligned_target]),
    )
    propagation_weight = PROPAGATION_WEIGHT * min(1.0, _estimate_purity(source, labels) / PURITY_THRESHOLD) ** 2
    prior = _select_prior(probabilities.mean(0), class_counts if full_class_counts is None else full_class_counts)
    for _ in range(ROUND_COUNT):
        propagated = _propagate_labels(probabilities, graph, propagation_weight)
        propagated = normalize(propagated * (prior / (propagated.mean(0) + 1e-6)) ** ALIGNMENT_EXPONENT, "l1")
        pseudo_labels, confidence = propagated.argmax(1), propagated.max(1) ** 2
        target_weights = confidence / (np.bincount(pseudo_labels, confidence)[pseudo_labels] + PSEUDO_COUNT)
        all_labels = np.concatenate([labels, pseudo_labels])
        weights = np.concatenate([compute_balancing_weights(labels), target_weights])
        adapted = fit_probe(features, all_labels, weights / np.bincount(all_labels, weights)[all_labels])
        probabilities = adapted(aligned_target)

    weight = min(1.0, domain_gap / DOMAIN_GAP_THRESHOLD)
    kernel = weight * adapted.kernel + (1 - weight) * source_only.kernel
    bias = weight * (adapted.bias - shift @ adapted.kernel) + (1 - weight) * source_only.bias
    probabilities = _propagate_labels(LinearProbe(kernel, bias)(target), graph, weight * propagation_weight)
    return SelfTrainingResult(LinearProbe(kernel, bias - source_mean @ kernel), probabilities, weight)


def _select_prior(predicted_fractions: np.ndarray, class_counts: np.ndarray) -> np.ndarray:
    """The source's class fractions if the target's predictions are clearly closer to them, or else uniform ones."""
    uniform, source_fractions = normalize([(class_counts > 0) + 1e-4, class_counts + 1e-4], "l1").astype(np.float32)
    is_similar = stats.entropy(predicted_fractions, source_fractions) < stats.entropy(predicted_fractions, uniform) / 2
    return source_fractions if is_similar else uniform


def _estimate_domain_gap(
    source: np.ndarray, class_counts: np.ndarray, target: np.ndarray, pseudo_labels: np.ndarray
) -> float:
    """0 if a target image's nearest neighbour is a source image as often as in one domain, and 1 if it never is."""
    features = normalize(np.concatenate([source, target]))
    nearest = NearestNeighbors(n_neighbors=2).fit(features).kneighbors(features[len(source) :])[1]
    own_indices = np.arange(len(source), len(features))
    source_neighbour_count = np.sum(np.where(nearest[:, 0] == own_indices, nearest[:, 1], nearest[:, 0]) < len(source))
    source_counts, target_counts = class_counts[pseudo_labels], np.bincount(pseudo_labels)[pseudo_labels]
    expected_count = np.sum(source_counts / np.maximum(source_counts + target_counts - 1, 1))
    # One standard deviation of the count is attributed to chance.
    return max(0.0, float(1 - (source_neighbour_count + expected_count**0.5) / max(expected_count, 1)))


def _estimate_purity(features: np.ndarray, labels: np.ndarray) -> float:
    """The chance-corrected fraction of edges within a class. It is low where classes differ by a small detail."""
    chance, edges = 1 / len(np.unique(labels)), build_neighbour_graph(features, NEIGHBOUR_COUNT, EDGE_EXPONENT).tocoo()
    weights = edges.data * (edges.row != edges.col) * compute_balancing_weights(labels)[edges.row]
    fraction = weights[labels[edges.row] == labels[edges.col]].sum() / max(weights.sum(), 1e-12)
    return max(0.0, float(fraction - chance) / max(1 - chance, 1e-12))


def _propagate_labels(probabilities: np.ndarray, graph: sparse.csr_matrix, weight: float) -> np.ndarray:
    propagated = probabilities
    for _ in range(PROPAGATION_STEP_COUNT):
        propagated = weight * (graph @ propagated) + (1 - weight) * probabilities
    return propagated.astype(np.float32)

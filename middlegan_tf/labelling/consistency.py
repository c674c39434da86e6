"""The default labeller for small, simple images such as digits."""

import numpy as np
import tensorflow as tf
from scipy import stats

from middlegan_tf.data.augmentation import augment_strongly, augment_weakly
from middlegan_tf.data.domain import Domain, LabelledDomain
from middlegan_tf.data.pipeline import BatchFunction, StatelessRng, build_sampler, compute_balancing_weights
from middlegan_tf.labelling.base import BuiltInLabeller
from middlegan_tf.labelling.objectives import FixMatch
from middlegan_tf.profiling.cnn_probe import BATCH_SIZE, CnnProbe, create_cnn_optimizer
from middlegan_tf.profiling.profile import DataProfile
from middlegan_tf.training.trainer import Trainer

PRIOR_SAMPLE_SIZE = 3000
# The part of each source batch whose classes are uniform, so that every class keeps its supervision.
UNIFORM_FRACTION = 0.2


class SmallImageLabeller(BuiltInLabeller):
    """Adapts the source-only CNN to the target by FixMatch with distribution alignment."""

    name = "small"

    def _fit(self, source: LabelledDomain, target: Domain, profile: DataProfile, trainer: Trainer) -> CnnProbe:
        assert isinstance(profile.source_only, CnnProbe)
        probe, steps = profile.source_only.clone(), self.settings.steps
        target_weights, target_prior = _plan_target_sampling(profile.source_only, source.class_counts, target)
        # Batch norm aligns the domains only if their batches have similar class distributions.
        source_prior = (1 - UNIFORM_FRACTION) * target_prior + UNIFORM_FRACTION / len(target_prior)
        model = FixMatch(probe.network, steps)
        model.compile(create_cnn_optimizer(steps))
        make_batch = _build_batch_function(probe, source, source_prior, target, target_weights)
        trainer.train("labeller", model, make_batch, steps)
        return probe


def _plan_target_sampling(
    source_only: CnnProbe, source_counts: np.ndarray, target: Domain
) -> tuple[np.ndarray | None, np.ndarray]:
    """Return the target images' sampling weights, or `None` for equal ones, and the class distribution they give.

    A skew that both domains have is undone, so that batches contain the rare classes. Any other skew in the
    predictions may come from the shift, and oversampling would then repeat their errors.
    """
    marginal = source_only(target.sample(PRIOR_SAMPLE_SIZE)).mean(0)
    source_divergence, uniform_divergence = (
        stats.entropy(marginal, counts + 1e-4) for counts in (source_counts, source_counts > 0)
    )
    if source_divergence >= uniform_divergence / 2:
        return None, marginal
    probabilities = source_only(target)
    weights = 1 / np.maximum(source_counts, source_counts[source_counts > 0].min())[probabilities.argmax(1)]
    return weights, np.average(probabilities, 0, weights).astype(np.float32)


def _build_batch_function(
    probe: CnnProbe, source: LabelledDomain, source_prior: np.ndarray, target: Domain, target_weights: np.ndarray | None
) -> BatchFunction:
    source_weights = compute_balancing_weights(source.labels) * source_prior[source.labels]
    sample_source = build_sampler(source, probe.image_size, source_weights)
    sample_target, config = build_sampler(target, probe.image_size, target_weights), probe.augmentation_config

    def make_batch(rng: StatelessRng) -> dict[str, tf.Tensor]:
        (source_images, indices), (target_images, _) = sample_source(rng, BATCH_SIZE), sample_target(rng, BATCH_SIZE)
        return {
            "source": augment_strongly(source_images, rng, config),
            "labels": tf.gather(source.labels, indices),
            "weak": augment_weakly(target_images, rng, config),
            # A target image may have a textured background already, and a second one would hide its content.
            "strong": augment_strongly(target_images, rng, config, add_texture=False),
        }

    return make_batch

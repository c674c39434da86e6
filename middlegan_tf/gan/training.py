"""Training a run's GANs."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from middlegan_tf.data.augmentation import AugmentationConfig
from middlegan_tf.data.domain import Domain, LabelledDomain
from middlegan_tf.data.pipeline import BatchFunction, StatelessRng, build_paired_batch_function
from middlegan_tf.gan.callbacks import log_fake_grid
from middlegan_tf.gan.model import MiddleGAN, create_optimizers
from middlegan_tf.gan.storage import SavedGans
from middlegan_tf.settings import GanSettings
from middlegan_tf.training.trainer import Trainer
from middlegan_tf.utils.files import write_atomically

GRID_INTERVAL_STEPS = 200
# With fewer images per class a discriminator overfits, so differentiable augmentation is on by default.
AUGMENTATION_THRESHOLD = 100
# The time constant of the generator's exponential moving average (EMA), as a fraction of the training steps.
EMA_WINDOW_FRACTION = 0.1
# At the generator's batch norm momentum of 0.9, this many batches leave 1% of the earlier statistics.
BATCH_NORM_UPDATE_STEPS = 44


def train_gan(
    name: str,
    source: Domain,
    target: Domain,
    settings: GanSettings,
    trainer: Trainer,
    augmentation_config: AugmentationConfig = AugmentationConfig(),
    should_stop: Callable[[MiddleGAN], bool] | None = None,
) -> MiddleGAN:
    """Train one GAN, which is class-conditional if the domains are labelled.

    With `settings.simplify`, the variation that `augmentation_config` marks as irrelevant is removed from the noise
    generator's real images. `should_stop` is called once, halfway through the training.
    """
    size = settings.image_size
    if settings.generator == "translation" or not settings.simplify:
        augmentation_config = AugmentationConfig()
    domains = [domain for domain in (source, target) if len(domain)]
    is_grey = augmentation_config.ignores_colour or all(domain.is_grey(size) for domain in domains)
    num_classes = len(source.class_names) if isinstance(source, LabelledDomain) else None
    has_few_images = min(map(len, domains)) < AUGMENTATION_THRESHOLD * (num_classes or 1)
    gan = MiddleGAN(
        num_classes,
        (size, size, 1 if is_grey else 3),
        generator=settings.generator,
        width=settings.width,
        batch_norm=settings.batch_norm,
        instance_noise=settings.instance_noise,
        equalise=settings.equalise,
        augment=has_few_images if settings.augment is None else settings.augment,
        seed=trainer.seed,
    )
    ema_momentum = max(0.0, 1 - 1 / (EMA_WINDOW_FRACTION * settings.steps))
    gan.compile(*create_optimizers(settings, use_ema=settings.average, ema_momentum=ema_momentum))

    def log_periodically(step: int) -> None:
        if step % GRID_INTERVAL_STEPS == 0 and step < settings.steps:
            log_fake_grid(gan, step, source)

    mean_image = (target or source).sample(1000).images(size).mean(0)
    make_batch = _normalize_batches(
        build_paired_batch_function(source, target, settings.batch_size, size), augmentation_config, mean_image
    )
    half_steps = settings.steps // 2
    if should_stop:
        trainer.train(name, gan, make_batch, half_steps, [log_periodically])
    # A checkpoint from beyond the halfway step has passed the test already.
    if not (should_stop and 0 < trainer.count_steps(name) == half_steps and should_stop(gan)):
        trainer.train(name, gan, make_batch, settings.steps, [log_periodically])
    if settings.average:
        _apply_ema(gan, settings.batch_size)
    writer = trainer.create_writer(name)
    with writer.as_default():
        log_fake_grid(gan, trainer.count_steps(name), source)
    writer.close()
    return gan


def _apply_ema(gan: MiddleGAN, batch_size: int) -> None:
    """Replace the generator's weights by their EMA, and recompute its batch norm statistics for those weights."""
    gan.optimizer.finalize_variable_values(gan.generator.trainable_variables)
    if gan.translates:
        # It has no batch norm.
        return

    def update_statistics(step: tf.Tensor) -> None:
        rng = StatelessRng(gan.seed, step)
        noise, labels = rng.normal((batch_size, gan.latent_dim)), rng.uniform([batch_size], 0, gan.num_classes or 1)
        gan.generator([noise, tf.cast(labels, tf.int32)] if gan.num_classes else noise, training=True)

    run_step = tf.function(lambda step: gan.distribute_strategy.run(update_statistics, (step,)), autograph=False)
    run_step = run_step.get_concrete_function(tf.TensorSpec((), tf.int32))
    for step in range(BATCH_NORM_UPDATE_STEPS):
        run_step(tf.constant(step))


def _normalize_batches(
    make_batch: BatchFunction, augmentation_config: AugmentationConfig, mean_image: np.ndarray
) -> BatchFunction:
    """Make images grey, of the polarity of `mean_image` and of full contrast, where `augmentation_config` allows."""
    polarity_template = (mean_image - mean_image.mean((0, 1))).astype(np.float32)

    def normalize(images: tf.Tensor) -> tf.Tensor:
        if augmentation_config.ignores_colour:
            images = tf.reduce_mean(images, -1, keepdims=True)
        if augmentation_config.inversion:
            images *= tf.where(tf.reduce_sum(images * polarity_template, (1, 2, 3), keepdims=True) < 0, -1.0, 1.0)
        if augmentation_config.lighting:
            low, high = (reduce(images, (1, 2, 3), keepdims=True) for reduce in (tf.reduce_min, tf.reduce_max))
            images = 2 * (images - low) / tf.maximum(high - low, 0.05) - 1
        return images

    def make_normalized_batch(rng: StatelessRng) -> dict[str, tf.Tensor]:
        batch = make_batch(rng)
        return {**batch, "source": normalize(batch["source"]), "target": normalize(batch["target"])}

    return make_normalized_batch


def train_gans(
    source: LabelledDomain,
    target: LabelledDomain,
    settings: GanSettings,
    trainer: Trainer,
    gans: SavedGans,
    augmentation_config: AugmentationConfig = AugmentationConfig(),
    should_stop: Callable[[MiddleGAN], bool] | None = None,
) -> None:
    """Train and save the GANs that `gans` lacks."""
    domains_by_name: dict[str, tuple[Domain, Domain]] = {"middlegan": (source, target)}
    if settings.per_class:
        domains_by_name = {
            f"class_{label:04}": (source.select_class(label).unlabelled(), target.select_class(label).unlabelled())
            for label in range(len(source.class_names))
        }
    for name, domains in domains_by_name.items():
        if not (path := gans.directory / f"{name}.keras").exists():
            training_name = f"gan_{name}" if settings.per_class else "gan"
            gan = train_gan(training_name, *domains, settings, trainer, augmentation_config, should_stop)
            with write_atomically(path) as temporary_path:
                gan.save(temporary_path)

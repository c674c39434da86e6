"""MiddleGAN: one generator against a source and a target discriminator."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from middlegan_tf.data.augmentation import apply_diff_augment
from middlegan_tf.data.pipeline import StatelessRng
from middlegan_tf.errors import InputError
from middlegan_tf.gan.networks import build_discriminator, build_generator
from middlegan_tf.gan.preprocessing import match_image_shape, normalize_contrast
from middlegan_tf.gan.sampling import SamplingMixin
from middlegan_tf.gan.translation import TranslationGenerator
from middlegan_tf.settings import GanSettings, Generator
from middlegan_tf.training.custom_step import (
    CustomStepModel,
    get_replica_weight,
    sum_regularization_losses,
    unpack_paired_batch,
)
from middlegan_tf.training.loss_scaling import get_loss_scale, uses_float16, wrap_loss_scaling
from middlegan_tf.training.optimizers import FusedAdam
from middlegan_tf.utils import runtime

DEFAULT_SETTINGS = GanSettings(generator="noise")
NETWORK_NAMES = ("generator", "source_discriminator", "target_discriminator")
OPTIMIZER_NAMES = ("optimizer", "source_optimizer", "target_optimizer")
NOISE_DECAY_STEPS = 600
# `by_class` draws from lower streams, so the noise is independent of the choice of images.
FIRST_NOISE_STREAM = 2**15


class _ForwardPass(NamedTuple):
    fakes: tf.Tensor
    fake_logits: list[tf.Tensor]
    # For each fake, the weighted sum over both discriminators of -log(1 - D(G(z))). The generator maximizes it.
    generator_objective: tf.Tensor
    discriminator_losses: list[tf.Tensor]
    # In the order of `NETWORK_NAMES`.
    regularization_losses: list[tf.Tensor]


@keras.saving.register_keras_serializable(package="middlegan")
class MiddleGAN(SamplingMixin, CustomStepModel):
    """A GAN whose fakes approach the Jensen-Shannon centroid of two domains.

    Args:
        num_classes: The number of classes, or `None` for an unconditional GAN.
        image_shape: The shape of one fake. Real images are resized to it, and converted to grey for one channel.
        generator: "noise", the default, draws images from noise. "translation" moves source images of any size
            towards the target, and trains at `image_shape`. A custom model maps `[noise, label]` (or `noise`,
            without classes) to a sample.
        source_discriminator: A custom model from `[sample, label]` (or `sample`) to one logit.
        target_discriminator: The same for the target. Custom models are trained in place, each with its own
            regularization losses and constraints.
        latent_dim: The length of the noise vector.
        width: The number of filters in the built-in networks' outermost layer. This, `instance_noise` and `equalise`
            default to the generator's values in `GanSettings`.
        batch_norm: Whether the built-in discriminators use batch normalization, as the paper's do.
        instance_noise: The initial standard deviation of the noise added to discriminator inputs. It decays to half.
        equalise: Whether to normalize contrast before adding that noise, so that both domains have the same
            signal-to-noise ratio. It applies to the built-in discriminators only.
        augment: Whether to apply differentiable translation and cutout to discriminator inputs (Zhao et al., 2020),
            which keeps the discriminators from overfitting a small domain.
        saturating: Whether to follow the gradient of Equation 2 itself, which vanishes for fakes that both
            discriminators reject.
        seed: The seed of the built-in networks' initial weights and of all noise.
        dtype: The built-in networks' policy. By default the global policy if it is set, else the fastest available.
    """

    def __init__(
        self,
        num_classes: int | None = None,
        image_shape: tuple[int, ...] = (DEFAULT_SETTINGS.image_size, DEFAULT_SETTINGS.image_size, 3),
        *,
        generator: keras.Model | Generator | None = None,
        source_discriminator: keras.Model | None = None,
        target_discriminator: keras.Model | None = None,
        latent_dim: int = 100,
        width: int | None = None,
        batch_norm: bool = DEFAULT_SETTINGS.batch_norm,
        instance_noise: float | None = None,
        equalise: bool | None = None,
        augment: bool = False,
        saturating: bool = False,
        seed: int = 0,
        dtype: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(["generator_loss", "source_loss", "target_loss"], dtype="float32", **kwargs)
        if num_classes is not None and num_classes < 1:
            raise InputError(f"`num_classes` should be positive, or None for no classes. Received {num_classes}.")
        if source_discriminator is not None and source_discriminator is target_discriminator:
            raise InputError("`source_discriminator` and `target_discriminator` should be two models. Received one.")
        if isinstance(generator, str) and generator not in ("noise", "translation"):
            raise InputError(f"`generator` should be 'noise', 'translation' or a model. Received {generator!r}.")
        self.translates = generator == "translation"
        if self.translates and (len(image_shape) != 3 or image_shape[0] != image_shape[1]):
            raise InputError(f"`image_shape` should be square for the generator 'translation'. Received {image_shape}.")
        defaults = GanSettings(generator=self.generator_kind)
        self.num_classes, self.latent_dim, self.batch_norm, self.augment = num_classes, latent_dim, batch_norm, augment
        self.saturating, self.seed, self.policy_name = saturating, seed, dtype
        self.width = width = width or defaults.width
        self.instance_noise = defaults.instance_noise if instance_noise is None else instance_noise
        self.equalise = defaults.equalise if equalise is None else equalise
        custom_generator = None if isinstance(generator, str) else generator
        discriminators = (source_discriminator, target_discriminator)
        self.is_custom = tuple(network is not None for network in (custom_generator, *discriminators))
        shape: Any = tuple(image_shape)
        policy = dtype or runtime.get_precision()
        with runtime.seed_initializers(seed):
            if self.translates:
                self.generator = TranslationGenerator(shape[-1], width, policy)
            else:
                self.generator = custom_generator or build_generator(shape, num_classes, latent_dim, width, policy)
            self.source_discriminator, self.target_discriminator = (
                network or build_discriminator(shape, num_classes, width, batch_norm, policy, name, self.translates)
                for network, name in zip(discriminators, NETWORK_NAMES[1:], strict=True)
            )
            self.image_shape = self._build_networks(shape)

    @property
    def generator_kind(self) -> Generator:
        return "translation" if self.translates else "noise"

    def _build_networks(self, image_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Call each network once to build it, and return the shape of one fake."""
        labels, noise = tf.zeros(2, tf.int32), tf.zeros((2, self.latent_dim))
        if self.translates:
            fakes = self.generator([tf.zeros((2, *image_shape)), noise, tf.zeros(2)])
        else:
            fakes = self._call_generator(noise, labels, training=False)
        for name in NETWORK_NAMES[1:]:
            logits = getattr(self, name)(self._pack_inputs(fakes, labels), training=False)
            if tf.size(logits) != 2:
                raise InputError(f"`{name}` should return one logit per sample. For 2 it returned {logits.shape}.")
        return tuple(fakes.shape[1:])

    def compile(  # type: ignore[override]
        self,
        optimizer: Any = None,
        source_optimizer: Any = None,
        target_optimizer: Any = None,
        *,
        auto_scale_loss: bool = True,
        **kwargs: Any,
    ) -> None:
        """Set one optimizer per network. `optimizer` is the generator's, and is copied for an omitted one.

        The default is Adam as `adapt` configures it. Other arguments are those of `keras.Model.compile`.
        """
        if optimizer is None:
            optimizer, template, _ = create_optimizers(GanSettings(generator=self.generator_kind))
        else:
            optimizer = template = keras.optimizers.get(optimizer)
        self.source_optimizer, self.target_optimizer = (
            type(template).from_config(template.get_config()) if argument is None else keras.optimizers.get(argument)
            for argument in (source_optimizer, target_optimizer)
        )
        if len({id(optimizer), id(self.source_optimizer), id(self.target_optimizer)}) < 3:
            raise InputError("Each network needs a separate optimizer. Received the same instance twice.")
        super().compile(optimizer, auto_scale_loss=False, **kwargs)
        self.loss_scaling_enabled = auto_scale_loss
        self.compile_options = keras.saving.serialize_keras_object(kwargs)
        self.build_optimizers()

    def build_optimizers(self) -> None:
        """Build the three optimizers, with loss scaling under float16. An optimizer that is built keeps its state."""
        needs_loss_scaling = self.loss_scaling_enabled and uses_float16(self)
        with self.distribute_strategy.scope():
            for optimizer_name, network_name in zip(OPTIMIZER_NAMES, NETWORK_NAMES, strict=True):
                optimizer = wrap_loss_scaling(getattr(self, optimizer_name), needs_loss_scaling)
                if not optimizer.built:
                    optimizer.build(getattr(self, network_name).trainable_variables)
                setattr(self, optimizer_name, optimizer)

    @property
    def optimizers(self) -> list[keras.optimizers.Optimizer]:
        return [getattr(self, name) for name in OPTIMIZER_NAMES]

    def train_step(self, data: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        with tf.GradientTape(persistent=True) as tape:
            forward = self._compute_losses(data, training=True)

        # Equation 2 is zero-sum: a discriminator's gradient at the fakes, negated, is the generator's.
        # So one backward pass through each discriminator serves both it and the generator.
        networks = [getattr(self, name) for name in NETWORK_NAMES]
        scales = [get_loss_scale(optimizer) for optimizer in self.optimizers]
        discriminator_gradients, fake_gradient = [], tf.zeros_like(forward.fakes)
        for network, scale, loss, factor in zip(
            networks[1:], scales[1:], forward.discriminator_losses, self._compute_gradient_factors(forward), strict=True
        ):
            sources = (network.trainable_variables, forward.fakes)
            weight_gradients, input_gradient = tape.gradient(loss, sources, scale * get_replica_weight())
            discriminator_gradients.append(weight_gradients)
            fake_gradient -= input_gradient / scale * tf.reshape(factor, [-1] + [1] * len(self.image_shape))
        generator_gradients = tape.gradient(
            [forward.fakes, forward.regularization_losses[0]],
            self.generator.trainable_variables,
            [fake_gradient * scales[0], tf.convert_to_tensor(scales[0] * get_replica_weight())],
        )

        # A discriminator's regularization has its own backward pass, so that it does not reach the generator.
        all_gradients = [generator_gradients, *discriminator_gradients]
        for index, network in enumerate(networks[1:], 1):
            loss, scale = forward.regularization_losses[index], scales[index] * get_replica_weight()
            gradients = tape.gradient(loss, network.trainable_variables, scale)
            all_gradients[index] = list(map(_add_gradients, all_gradients[index], gradients))

        for network, optimizer, gradients in zip(networks, self.optimizers, all_gradients, strict=True):
            if gradients:
                optimizer.apply(gradients, network.trainable_variables)
        return self._report_losses(forward)

    def _compute_gradient_factors(self, forward: _ForwardPass) -> list[tf.Tensor]:
        """For each discriminator and fake, the factor that turns the gradient of Equation 2 into the generator's."""
        if self.saturating:
            return [tf.ones(1)] * 2
        if self.translates:
            # Each discriminator's usual non-saturating loss. Under the joint one below, a source discriminator that
            # accepts the fakes leaves the target's gradient saturated, and they stay at the source.
            return [1 / (1e-6 + tf.exp(logits)) for logits in forward.fake_logits]
        # Ascend log(exp(objective) - 1) instead of the objective. For one discriminator that is its logit.
        # For two it keeps the optimum of Equation 2, which the sum of their non-saturating losses does not.
        return [1 / (1e-6 - tf.math.expm1(-forward.generator_objective))] * 2

    def test_step(self, data: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        return self._report_losses(self._compute_losses(data, training=False))

    def _report_losses(self, forward: _ForwardPass) -> dict[str, tf.Tensor]:
        adversarial_losses = [-tf.reduce_mean(forward.generator_objective), *forward.discriminator_losses]
        return self.update_metrics(*map(tf.add, adversarial_losses, forward.regularization_losses))

    def _compute_losses(self, data: Mapping[str, tf.Tensor], training: bool) -> _ForwardPass:
        data = unpack_paired_batch(data)
        batch_size = data["source"].shape[0] or tf.shape(data["source"])[0]
        labels = data["labels"] if self.num_classes else None
        # The optimizer of a frozen network takes no steps.
        step = tf.reduce_max([tf.convert_to_tensor(optimizer.iterations) for optimizer in self.optimizers])
        rng = StatelessRng(self.seed, step, FIRST_NOISE_STREAM)
        latents = _sample_replica_normal(rng, batch_size, (self.latent_dim,))
        source, target = (match_image_shape(data[name], self.image_shape) for name in ("source", "target"))
        source_weight, target_weight = 1.0, tf.cast(data.get("has_target", 1.0), tf.float32)
        if self.translates:
            # As in DLOW (Gong et al., 2019), a random interpolation weights the two discriminators. Half are uniform,
            # and half are 1. The discriminators don't see it, so uniform ones alone would overshoot the target at 1.
            interpolation = tf.minimum(1 + tf.math.erf(_sample_replica_normal(rng, batch_size, ()) / 2**0.5), 1.0)
            fakes = self.generator([source, latents, interpolation], training=training)
            source_weight, target_weight = 2 * (1 - interpolation), 2 * interpolation * target_weight
        else:
            fakes = self._call_generator(latents, labels, training)
        regularization_losses = [sum_regularization_losses(self.generator)]
        # Each term of the loss is a mean over one kind of image, so all four can share one sample of noise.
        noise_decay = (1 + tf.exp(-tf.cast(step, tf.float32) / NOISE_DECAY_STEPS)) / 2
        noise = self.instance_noise * noise_decay * _sample_replica_normal(rng, batch_size, self.image_shape)
        offsets = _sample_replica_normal(rng, batch_size, (4,))
        augmented_fakes = self._augment_discriminator_inputs(fakes, offsets, noise)
        labels = None if labels is None else tf.concat([labels, labels], 0)

        discriminator_losses, all_fake_logits, generator_objective = [], [], 0.0
        for network, reals, weight in (
            (self.source_discriminator, source, source_weight),
            (self.target_discriminator, target, target_weight),
        ):
            reals = self._augment_discriminator_inputs(reals, offsets, noise)
            # One batch, so that a discriminator with batch norm cannot separate them by their batch statistics.
            logits = network(self._pack_inputs(tf.concat([reals, augmented_fakes], 0), labels), training=training)
            regularization_losses.append(sum_regularization_losses(network))
            real_logits, fake_logits = tf.split(tf.cast(tf.reshape(logits, [-1]), tf.float32), 2)
            # Equation 2: softplus(-logit) is -log D(x), and softplus(logit) is -log(1 - D(G(z))).
            real_term, fake_term = weight * tf.nn.softplus(-real_logits), weight * tf.nn.softplus(fake_logits)
            discriminator_losses.append(tf.reduce_mean(real_term + fake_term))
            all_fake_logits.append(fake_logits)
            generator_objective += fake_term
        return _ForwardPass(fakes, all_fake_logits, generator_objective, discriminator_losses, regularization_losses)

    def _augment_discriminator_inputs(self, images: tf.Tensor, offsets: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        if self.equalise and not any(self.is_custom[1:]):
            images = normalize_contrast(images)
        return (apply_diff_augment(images, offsets) if self.augment else images) + noise

    def call(self, inputs: Any, training: bool | None = None) -> tf.Tensor:
        """Run the generator."""
        return self.generator(inputs, training=training)

    def get_config(self) -> dict[str, Any]:
        # Built-in networks are rebuilt, not stored, so a saved GAN takes the precision of the machine that loads it.
        custom_networks = {
            name: getattr(self, name)
            for name, is_custom in zip(NETWORK_NAMES, self.is_custom, strict=True)
            if is_custom
        }
        keys = (
            "name",
            "num_classes",
            "image_shape",
            "latent_dim",
            "width",
            "batch_norm",
            "instance_noise",
            "equalise",
            "augment",
            "saturating",
            "seed",
        )
        config = {key: getattr(self, key) for key in keys} | {"dtype": self.policy_name}
        return config | {"generator": self.generator_kind} | custom_networks

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "MiddleGAN":
        return cls(**keras.saving.deserialize_keras_object(config))

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled:
            return {}
        optimizers = keras.saving.serialize_keras_object(dict(zip(OPTIMIZER_NAMES, self.optimizers, strict=True)))
        return {**optimizers, **self.compile_options, "loss_scaling_enabled": self.loss_scaling_enabled}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        # The stored state fits the optimizers as they were saved. `build_optimizers` adds loss scaling before training.
        arguments = keras.saving.deserialize_keras_object(config)
        loss_scaling_enabled = arguments.pop("loss_scaling_enabled", True)
        self.compile(**{**arguments, "auto_scale_loss": False})
        self.loss_scaling_enabled = loss_scaling_enabled


def create_optimizers(settings: GanSettings, **generator_options: Any) -> tuple[FusedAdam, FusedAdam, FusedAdam]:
    """Create the optimizers of the generator, with `generator_options`, and of the two discriminators."""
    betas = settings.beta_1, settings.beta_2
    return (
        FusedAdam(settings.generator_learning_rate, *betas, **generator_options),
        FusedAdam(settings.discriminator_learning_rate, *betas),
        FusedAdam(settings.discriminator_learning_rate, *betas),
    )


def _add_gradients(first: tf.Tensor | None, second: tf.Tensor | None) -> tf.Tensor | None:
    """Add two gradients, of which each may be sparse or `None`."""
    if first is None or second is None:
        return second if first is None else first
    return tf.add_n([first, second])


def _sample_replica_normal(rng: StatelessRng, batch_size: Any, shape: tuple[int, ...]) -> tf.Tensor:
    """Return this replica's slice of one sample for the global batch, so that the replica count changes nothing."""
    context = tf.distribute.get_replica_context()
    return rng.normal((context.num_replicas_in_sync, batch_size, *shape))[context.replica_id_in_sync_group]

"""A functional model whose `fit` traces its step once."""

import keras

from middlegan_tf.training.optimizer_setup import OptimizerSetupMixin


@keras.saving.register_keras_serializable(package="middlegan")
class TracedOnce(OptimizerSetupMixin, keras.Model):
    """Builds its optimizer before tracing, which halves the time to the first step."""

import keras
import numpy as np
import pytest

import middlegan_tf as mg
import samples
from middlegan_tf.data.pipeline import build_paired_batch_function
from middlegan_tf.errors import DivergedError
from middlegan_tf.gan.model import create_optimizers
from middlegan_tf.settings import GanSettings
from middlegan_tf.training.trainer import Trainer


def build_gan():
    gan = mg.MiddleGAN(3, (8, 8, 1), width=4)
    gan.compile(*create_optimizers(GanSettings(), use_ema=True))
    source, target = mg.read_labelled(samples.load_source()), mg.read_labelled(samples.load_target())
    return gan, build_paired_batch_function(source, target, 8, 8)


def build_dropout_model(dtype="float32"):
    keras.utils.set_random_seed(0)
    hidden = keras.layers.Dense(8, dtype=dtype)
    model = keras.Sequential([keras.Input((2,)), hidden, keras.layers.Dropout(0.5), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model, lambda rng: (rng.normal((4, 2)), rng.normal((4, 1)))


def train(build_model, trainer, callbacks=()):
    """Return all variables after 50 steps. Each call's layers get new generated names, as in another process."""
    model, make_batch = build_model()
    trainer.train("model", model, make_batch, 50, callbacks)
    optimizers = getattr(model, "optimizers", [model.optimizer])
    return np.concatenate([np.ravel(variable) for owner in (model, *optimizers) for variable in owner.variables])


@pytest.mark.parametrize("build_model", [build_gan, build_dropout_model])
def test_resumed_training_equals_uninterrupted_training(tmp_path, monkeypatch, build_model):
    def interrupt(step):
        if step == 40:
            raise KeyboardInterrupt

    monkeypatch.setattr("middlegan_tf.training.trainer.CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        train(build_model, Trainer(checkpoints=tmp_path), [interrupt])
    steps, resumed, uninterrupted = [], Trainer(checkpoints=tmp_path), Trainer()
    expected = train(build_model, uninterrupted)
    np.testing.assert_array_equal(train(build_model, resumed, [steps.append]), expected)
    np.testing.assert_array_equal(train(build_model, Trainer(checkpoints=tmp_path), [steps.append]), expected)
    assert steps == [40, 50]
    assert resumed.curves == uninterrupted.curves


def test_checkpoints_of_another_format_or_optimizer_are_ignored(tmp_path):
    np.savez(tmp_path / "model.npz", np.zeros((2, 8)), step=40, curve="[]")
    train(lambda: build_dropout_model("mixed_float16"), Trainer(checkpoints=tmp_path))
    steps = []
    variables = train(build_dropout_model, Trainer(checkpoints=tmp_path), [steps.append])
    np.testing.assert_array_equal(variables, train(build_dropout_model, Trainer()))
    assert steps == [20, 40, 50]


def test_a_non_finite_loss_stops_training():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e9), "mse")
    with pytest.raises(DivergedError, match="toy diverged by step 20"):
        Trainer().train("toy", model, lambda rng: (rng.normal((4, 1)), rng.normal((4, 1))), 100)

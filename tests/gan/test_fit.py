"""`MiddleGAN` under the standard features of Keras's `fit`."""

import keras
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import middlegan_tf as mg
import samples

LOSS_NAMES = {"generator_loss", "source_loss", "target_loss"}


def build_gan(*optimizers, **options):
    gan = mg.MiddleGAN(3, (8, 8, 1), width=4)
    gan.compile(*optimizers, **options)
    return gan


def build_batches(**options):
    return mg.by_class(
        samples.load_source(), samples.load_target(), batch_size=8, image_size=8, steps_per_epoch=4, **options
    )


def fit_gan(gan, epochs=2, **options):
    gan.fit(build_batches(), epochs=epochs, verbose=0, **options)
    return gan


def flatten_state(gan):
    variables = [*gan.weights, *(variable for optimizer in gan.optimizers for variable in optimizer.variables)]
    return np.concatenate([np.ravel(variable.numpy()) for variable in variables])


@pytest.fixture(scope="module")
def expected_state():
    return flatten_state(fit_gan(build_gan()))


@pytest.mark.parametrize("optimizers", [(), ("adam", "rmsprop", "sgd")])
def test_a_checkpoint_holds_all_optimizer_state_and_resumes_training(tmp_path, optimizers):
    gan = fit_gan(build_gan(*optimizers), callbacks=[keras.callbacks.ModelCheckpoint(tmp_path / "gan.keras")])
    loaded = keras.saving.load_model(tmp_path / "gan.keras")
    np.testing.assert_array_equal(flatten_state(loaded), flatten_state(gan))
    np.testing.assert_array_equal(flatten_state(fit_gan(loaded)), flatten_state(fit_gan(gan)))


def test_custom_networks_are_trained_in_place_and_saved(tmp_path):
    generator = keras.Sequential([keras.Input((100,)), keras.layers.Dense(64, "tanh"), keras.layers.Reshape((8, 8, 1))])
    before = generator.get_weights()[0]
    gan = mg.MiddleGAN(image_shape=(8, 8, 1), generator=generator, width=4)
    gan.compile()
    fit_gan(gan).save(tmp_path / "gan.keras")
    assert not np.array_equal(generator.get_weights()[0], before)
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "gan.keras").generate(3)[0], gan.generate(3)[0])


def test_backup_and_restore_resumes(tmp_path, expected_state):
    def crash(epoch, logs):
        if epoch == 1:
            raise RuntimeError("simulated crash")

    crash_callback = keras.callbacks.LambdaCallback(on_epoch_begin=crash)
    with pytest.raises(RuntimeError, match="simulated crash"):
        fit_gan(build_gan(), callbacks=[keras.callbacks.BackupAndRestore(tmp_path), crash_callback])
    gan = build_gan()
    history = gan.fit(
        build_batches(initial_epoch=1), epochs=2, verbose=0, callbacks=[keras.callbacks.BackupAndRestore(tmp_path)]
    )
    assert history.epoch == [1]
    np.testing.assert_array_equal(flatten_state(gan), expected_state)


def test_tensorboard_gets_losses_and_fakes(tmp_path):
    fit_gan(build_gan(), callbacks=[keras.callbacks.TensorBoard(tmp_path), mg.FakeGrids(tmp_path / "fakes")])
    tags = {name: EventAccumulator(str(tmp_path / name)).Reload().Tags()["tensors"] for name in ("train", "fakes")}
    assert {f"epoch_{name}" for name in LOSS_NAMES} <= set(tags["train"])
    assert tags["fakes"] == ["fakes"]


def test_early_stopping_monitors_validation_data_without_training_on_it(expected_state):
    early_stopping = keras.callbacks.EarlyStopping("val_source_loss", min_delta=100, patience=1, mode="min")
    gan = fit_gan(build_gan(), epochs=9, validation_data=build_batches(seed=1), callbacks=[early_stopping])
    assert set(gan.history.history) == LOSS_NAMES | {f"val_{name}" for name in LOSS_NAMES}
    assert gan.history.epoch == [0, 1]
    np.testing.assert_array_equal(flatten_state(gan), expected_state)


@pytest.mark.parametrize("options", [{"steps_per_execution": 2}, {"run_eagerly": True}])
def test_execution_options_do_not_change_the_result(options, expected_state):
    np.testing.assert_allclose(flatten_state(fit_gan(build_gan(**options))), expected_state, atol=2e-3)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_updates_match_float32(global_policy, tmp_path, policy):
    def compute_update_norms(gan):
        gan.compile(keras.optimizers.SGD(0.1))
        networks = (gan.generator, gan.source_discriminator, gan.target_discriminator)
        weights = [network.trainable_weights[-1] for network in networks]
        initial_values = [weight.numpy() for weight in weights]
        fit_gan(gan, 1)
        return [np.linalg.norm(weight.numpy() - value) for weight, value in zip(weights, initial_values, strict=True)]

    expected = compute_update_norms(mg.MiddleGAN(3, (8, 8, 1), width=4, dtype="float32"))
    global_policy(policy)
    gan = mg.MiddleGAN(3, (8, 8, 1), width=4)
    np.testing.assert_allclose(compute_update_norms(gan), expected, rtol=0.2)
    assert policy in {layer.dtype_policy.name for layer in gan.generator.layers}
    is_scaled = [isinstance(optimizer, keras.optimizers.LossScaleOptimizer) for optimizer in gan.optimizers]
    assert is_scaled == [policy == "mixed_float16"] * 3

    gan.save(tmp_path / "gan.keras")
    global_policy("float32")
    np.testing.assert_array_equal(flatten_state(keras.saving.load_model(tmp_path / "gan.keras")), flatten_state(gan))


def test_the_default_optimizers_are_loss_scaled_under_float16(global_policy):
    global_policy("mixed_float16")
    gan = fit_gan(build_gan(), 1)
    assert [int(optimizer.inner_optimizer.iterations) for optimizer in gan.optimizers] == [4, 4, 4]


@pytest.mark.parametrize("auto_scale_loss", [True, False])
def test_a_float32_gan_loaded_under_float16_resumes_with_loss_scaling(global_policy, tmp_path, auto_scale_loss):
    gan = mg.MiddleGAN(3, (8, 8, 1), width=4)
    gan.compile(auto_scale_loss=auto_scale_loss)
    fit_gan(gan, 1).save(tmp_path / "float32.keras")
    global_policy("mixed_float16")
    loaded = keras.saving.load_model(tmp_path / "float32.keras")
    np.testing.assert_array_equal(flatten_state(loaded), flatten_state(gan))

    fit_gan(loaded, 1).save(tmp_path / "float16.keras")
    for optimizer in loaded.optimizers:
        assert isinstance(optimizer, keras.optimizers.LossScaleOptimizer) == auto_scale_loss
        assert int(optimizer.iterations) == 8
    np.testing.assert_array_equal(
        flatten_state(keras.saving.load_model(tmp_path / "float16.keras")), flatten_state(loaded)
    )


def test_fit_under_xla_resizes_and_augments_images():
    gan = mg.MiddleGAN(3, (12, 12, 1), width=4, batch_norm=True, augment=True)
    gan.compile(jit_compile=True)
    logs = fit_gan(gan, 1, validation_data=build_batches(seed=1)).history.history
    assert gan.jit_compile
    assert [int(optimizer.iterations) for optimizer in gan.optimizers] == [4, 4, 4]
    assert np.isfinite(list(logs.values())).all()


def test_train_on_batch_takes_a_step():
    gan = mg.MiddleGAN(None, (8, 8, 1), width=4)
    gan.compile()
    gan.train_on_batch({name: np.zeros((2, 8, 8, 1), np.float32) for name in ("source", "target")})
    assert [int(optimizer.iterations) for optimizer in gan.optimizers] == [1, 1, 1]

from unittest import mock

import keras
import numpy as np
import pytest
import safetensors.numpy
from matplotlib import cbook

import middlegan_tf as mg
from middlegan_tf.data import pixels
from middlegan_tf.models import optimization
from middlegan_tf.models.backbone import Backbone
from middlegan_tf.models.convolutions import Conv2D
from middlegan_tf.models.inception_v3 import INCEPTION_V3
from middlegan_tf.models.layers import FusedBatchNormalization
from middlegan_tf.training.traced_once import TracedOnce

IMAGES = np.random.default_rng(0).uniform(-1, 1, (4, 75, 75, 3)).astype(np.float32)


def test_the_imagenet_weights_recognise_a_photograph():
    backbone = Backbone(INCEPTION_V3, 1)
    model = backbone.build_classifier(1000, 299)
    tensors = safetensors.numpy.load_file(backbone.fetch_weights_file())
    model.get_layer("logits").set_weights([tensors["fc.weight"].T, tensors["fc.bias"]])
    portrait = mg.read_unlabelled(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)).images(299)
    # Twice, since oneDNN takes a minute over one image alone.
    probabilities = model(pixels.scale(portrait.repeat(2, 0))).numpy()[0]
    assert probabilities.argmax() == 652  # military uniform


def test_the_model_for_a_users_fit_has_optimized_layers_and_loads_again(tmp_path):
    model = mg.inception_v3(2, 107, "random")
    assert isinstance(model, TracedOnce)
    optimized_layers = {
        type(layer): layer for layer in model.layers if type(layer).__module__.startswith("middlegan_tf")
    }
    assert {FusedBatchNormalization, Conv2D} <= optimized_layers.keys()
    for kind, layer in optimized_layers.items():
        keras.Model(layer.input, layer.output).save(tmp_path / "part.keras")
        assert type(keras.saving.load_model(tmp_path / "part.keras").layers[-1]) is kind


def test_a_users_fit_traces_its_step_once_and_the_model_loads_again(tmp_path):
    image = keras.Input((75, 75, 3))
    model = TracedOnce(image, keras.layers.Dense(2)(keras.layers.GlobalAveragePooling2D()(image)))
    model.compile("adam", "mse")
    with mock.patch.object(model, "train_step", wraps=model.train_step) as step:
        model.fit(IMAGES, np.ones((4, 2)), verbose=0)
    assert step.call_count == 1
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert int(loaded.optimizer.iterations.numpy()) == 1
    np.testing.assert_array_equal(loaded(IMAGES), model(IMAGES))


def test_layer_names_which_order_the_gradients_sums_do_not_depend_on_earlier_models():
    first, second = (
        [layer.name for layer in Backbone(INCEPTION_V3, 11, weights="random").build_classifier(2, 75).layers[1:]]
        for _ in range(2)
    )
    assert first == second
    assert len(set(first)) == len(first)


def test_a_wrong_weights_file_is_named(tmp_path):
    (tmp_path / "a.safetensors").write_text("not weights")
    with pytest.raises(mg.InputError, match=r"a\.safetensors does not hold"):
        mg.inception_v3(2, 75, tmp_path / "a.safetensors")


def compute_logits(model):
    """Probabilities for noise can round to 0 and 1."""
    return np.asarray(keras.Model(model.input, model.get_layer("logits").output)(IMAGES))


def test_the_optimized_model_is_smaller_computes_the_same_and_its_weights_copy_back(run):
    model = keras.saving.load_model(run.files.classifier)
    np.testing.assert_allclose(optimization.build_inference_model(model)(IMAGES), model(IMAGES), atol=1e-4)
    optimized = optimization.build_optimized_model(model, "float32")
    assert optimized.count_params() < 0.75 * model.count_params()
    before = compute_logits(optimized)
    optimized.set_weights([weights * 1.01 for weights in optimized.get_weights()])
    optimization.copy_trained_weights(optimized, model)
    after = compute_logits(optimized)
    assert np.abs(compute_logits(model) - after).max() < 0.01 * np.abs(before - after).max()

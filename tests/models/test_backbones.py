import keras
import numpy as np
import pytest
import tensorflow as tf

import middlegan_tf as mg
import samples
from middlegan_tf.models.inference import build_predictor
from middlegan_tf.models.optimization import build_inference_model


def test_a_backbone_registered_from_outside_labels_and_serves(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", pytest.fail)
    settings = {"labeller.backbone": samples.TOY_BACKBONE.name, "classifier.backbone": samples.TOY_BACKBONE.name}
    images, labels = samples.load_target()
    run = mg.adapt(samples.load_source(), images, tmp_path, fakes=0, labeller="features", settings=settings)
    assert run.classifier.count_params() == (192 + 1) * 3
    served = tf.saved_model.load(run.summary()["saved_model"]).signatures["pixels"](images=np.stack([images] * 3, -1))
    assert np.mean(served["class_id"] == labels) > 0.9


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("labeller.backbone", "dinov2", r"`labeller\.backbone` should be one of .*dinov2-base.* Received 'dinov2'"),
        ("classifier.backbone", "vgg", r"`classifier\.backbone` should be one of .*inception-v3"),
        ("classifier.image_size", 74, "at least 75 for inception-v3"),
        ("classifier.frozen_blocks", 13, "at most 12 for inception-v3"),
    ],
)
def test_an_unknown_backbone_or_a_value_outside_its_range_is_refused(tmp_path, key, value, message):
    with pytest.raises(mg.InputError, match=message):
        mg.adapt(samples.load_source(), samples.load_target(), tmp_path / "run", settings={key: value})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("image_count", [1, 2, 257])
def test_no_network_runs_on_a_batch_of_one_image(image_count):
    def network(images):
        return tf.stack(
            [images[:, 0, 0, 0], tf.fill(tf.shape(images)[:1], tf.cast(tf.shape(images)[0], tf.float32))], 1
        )

    images = np.random.default_rng(0).integers(0, 256, (image_count, 8, 8), np.uint8)
    first_pixels, batch_sizes = build_predictor(network, 8)(mg.read_unlabelled(images)).T
    np.testing.assert_allclose(first_pixels, images[:, 0, 0] / 127.5 - 1, atol=1e-6)
    assert batch_sizes.min() >= 2


def test_batch_norm_is_not_folded_across_an_activation():
    inputs, norm = keras.Input((6, 6, 3)), keras.layers.BatchNormalization()
    model = keras.Model(inputs, norm(keras.layers.Conv2D(4, 3, activation="relu")(inputs)))
    norm.moving_mean.assign(np.ones(4))
    images = np.random.default_rng(0).normal(size=(2, 6, 6, 3)).astype(np.float32)
    np.testing.assert_allclose(build_inference_model(model)(images), model(images), atol=1e-4)

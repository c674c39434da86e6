import keras
import numpy as np
import pytest

import middlegan_tf as mg
from middlegan_tf.data.augmentation import AugmentationConfig
from middlegan_tf.models.optimization import build_inference_model
from middlegan_tf.profiling.cnn_probe import CnnProbe


@pytest.mark.parametrize(
    "config",
    [
        AugmentationConfig(),
        AugmentationConfig(grey=True, lighting=True, inversion=True),
        AugmentationConfig(colour=True, lighting=True),
    ],
)
def test_the_saved_classifier_matches_the_probe_and_its_head_features(config, tmp_path, monkeypatch):
    monkeypatch.setenv("MIDDLEGAN_PRECISION", "float32")
    rng, probe = np.random.default_rng(0), CnnProbe(16, config, 3, seed=0)
    probe.network.set_weights([weight + rng.normal(0, 0.03, weight.shape) for weight in probe.network.get_weights()])
    images = rng.integers(0, 256, (4, 16, 16, 3), np.uint8)
    domain = mg.read_unlabelled(images)
    probe.build_classifier().save(tmp_path / "classifier.keras")
    classifier = keras.saving.load_model(tmp_path / "classifier.keras")

    probabilities = build_inference_model(classifier)(images / 127.5 - 1)
    assert np.ptp(probabilities, axis=0).max() > 1e-3
    np.testing.assert_allclose(probabilities, probe(domain), atol=1e-5)
    head_outputs = classifier.get_layer("logits")(probe.extract_head_features(domain))
    np.testing.assert_allclose(keras.ops.softmax(head_outputs), probabilities, atol=1e-5)

import dataclasses
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import middlegan_tf as mg
import samples
from middlegan_tf.labelling.zero_shot import create_prompts
from middlegan_tf.models.backbone import extract_feature_model, resize_bicubic
from middlegan_tf.models.inference import build_predictor
from middlegan_tf.models.optimization import build_inference_model
from middlegan_tf.training.trainer import Trainer


@pytest.fixture
def text_encoder():
    """Registers "toy-text", a backbone that resizes its input, and returns the mock of its text encoder."""
    encoder = mock.Mock(side_effect=lambda prompts: np.random.default_rng(0).normal(size=(len(prompts), 192)))
    changes = {"name": "toy-text", "select_network_size": lambda side: 16, "load_text_encoder": lambda: encoder}
    mg.register_backbone(dataclasses.replace(samples.TOY_BACKBONE, **changes))
    return encoder


def fit_labeller(backbone, class_names):
    images, labels = samples.load_source()
    source, target = mg.read_labelled((images, np.array(class_names)[labels])), samples.load_target()[0]
    return mg.FeatureLabeller(mg.LabellerSettings(backbone=backbone)).fit(source, mg.read_unlabelled(target), Trainer())


@pytest.mark.parametrize("names", [["0", "1"], ["class_a", "class_b"], ["n0144", "n0153"], ["Type 1", "type2"]])
def test_names_without_a_distinguishing_word_give_no_prompts(names):
    assert create_prompts(names) is None


def test_prompts_use_descriptions_or_else_the_words_of_the_name():
    prompts = create_prompts(["desk_lamp", "BikeHelmet", "3"], [("3", "a mug"), ("3", "a cup")])
    assert prompts == [["a photo of a desk lamp."], ["a photo of a Bike Helmet."], ["a mug", "a cup"]]


def test_the_text_encoder_runs_once_per_prompt_and_never_for_meaningless_names(text_encoder):
    fit_labeller("toy-text", ["class_a", "class_b", "class_c"])
    text_encoder.assert_not_called()
    for _ in range(2):
        fit_labeller("toy-text", ["ant", "bee", "cow"])
    text_encoder.assert_called_once_with([f"a photo of a {name}." for name in ("ant", "bee", "cow")])


def test_the_saved_classifier_reproduces_the_predictions_from_cached_features(text_encoder, tmp_path):
    predictor = fit_labeller("toy + toy-text", ["elk", "fox", "gnu"])
    predictor.build_classifier().save(tmp_path / "labeller.keras")
    classifier = keras.saving.load_model(tmp_path / "labeller.keras")
    images, labels = samples.load_target()
    domain = mg.read_unlabelled(images)
    expected = predictor.result.probe(predictor.extract_head_features(domain))
    assert np.mean(expected.argmax(1) == labels) > 0.9
    for model in (classifier, build_inference_model(classifier)):
        np.testing.assert_allclose(build_predictor(model, model.input_shape[1])(domain), expected, atol=1e-4)


@pytest.mark.parametrize("size", [7, 25])
def test_resizing_by_matrices_equals_tensorflows_bicubic_resizing(size):
    inputs, images = keras.Input((10, 10, 3)), np.random.default_rng(0).uniform(-1, 1, (2, 10, 10, 3))
    expected = np.clip(tf.image.resize(images, (size, size), "bicubic", antialias=True), -1, 1)
    np.testing.assert_allclose(keras.Model(inputs, resize_bicubic(inputs, size))(images), expected, atol=1e-5)


def test_class_descriptions_reach_the_text_encoder_and_identify_the_run(text_encoder, tmp_path):
    def adapt(descriptions):
        settings = {"labeller.backbone": "toy-text", "classifier.backbone": "toy"}
        domains = (samples.load_source(), samples.load_target()[0])
        return mg.adapt(
            *domains, tmp_path, class_descriptions=descriptions, fakes=0, labeller="features", settings=settings
        )

    with pytest.raises(mg.InputError, match="name 'seven'"):
        adapt({"seven": "a hook"})
    assert not any(tmp_path.iterdir())
    assert not any("No effect" in warning for warning in adapt({0: "a ring"}).report["warnings"])
    text_encoder.assert_called_once_with(["a ring", "a photo of a 1.", "a photo of a 2."])
    with pytest.raises(mg.InputError, match=r"labeller\.class_descriptions was"):
        adapt({0: "an oval"})


@pytest.mark.parametrize(("margin", "expected_fraction"), [(0, 1.0), (3, 0.7)])
def test_a_wider_framing_is_cropped_in_the_features_and_in_the_classifier(margin, expected_fraction):
    rng, labels = np.random.default_rng(0), np.arange(60) % 2

    def create_images():
        """Noise whose first or last two rows are bright, so that a crop of the source's framing loses the class."""
        images = rng.integers(100, 160, (60, 16, 16), np.uint8)
        images[labels == 0, :2], images[labels == 1, -2:] = 200, 200
        return images

    source = mg.read_labelled((create_images(), labels))
    padding = [(0, 0), (margin, margin), (margin, margin)]
    target = mg.read_unlabelled(np.pad(create_images(), padding, constant_values=130))
    predictor = mg.FeatureLabeller(mg.LabellerSettings(backbone="toy")).fit(source, target, Trainer())
    assert predictor.view.crop_fraction == expected_fraction
    assert predictor(target).argmax(1).tolist() == labels.tolist()
    network = build_inference_model(extract_feature_model(predictor.build_classifier()))
    np.testing.assert_allclose(build_predictor(network, 16)(target), predictor.extract_head_features(target), atol=0.01)

import keras
import numpy as np
import tensorflow as tf

import middlegan_tf as mg
import samples
from middlegan_tf.labelling.fixbi.labeller import build_resnet_50
from middlegan_tf.labelling.fixbi.models import assign_pseudo_labels
from middlegan_tf.profiling.profile import create_profile
from middlegan_tf.training.trainer import Trainer

BATCH = {
    "source": tf.random.stateless_normal((64, 4), (0, 0)),
    "target": tf.random.stateless_normal((64, 4), (1, 0)),
    "labels": tf.range(64) % 3,
}


def build_network():
    inputs = keras.Input((4,))
    hidden = keras.layers.Dense(8, "tanh", kernel_initializer=keras.initializers.GlorotNormal(0))(inputs)
    return keras.Model(inputs, keras.layers.Dense(3, kernel_initializer=keras.initializers.GlorotNormal(1))(hidden))


def test_both_models_start_from_the_baseline_and_both_are_updated():
    baseline = build_network()
    initial_kernel = baseline.get_weights()[0]
    model = mg.FixBi(baseline, warm_up_steps=1)
    model.compile(keras.optimizers.SGD(0.1))
    assert all(np.array_equal(each.get_weights()[0], initial_kernel) for each in model.networks)
    model.train_on_batch(BATCH)
    first_update, second_update = (each.get_weights()[0] - initial_kernel for each in model.networks)
    # Far larger updates than weight decay alone would give.
    assert min(np.abs(each).max() for each in (first_update, second_update, first_update - second_update)) > 1e-3
    np.testing.assert_array_equal(baseline.get_weights()[0], initial_kernel)


def test_matching_and_consistency_begin_after_the_warm_up():
    model = mg.FixBi(build_network(), warm_up_steps=2)
    model.compile(keras.optimizers.SGD(0.1))
    logs = model.fit(tf.data.Dataset.from_tensors(BATCH), epochs=3, verbose=0).history
    for name in ("matching_loss", "consistency_loss"):
        assert [value > 0 for value in logs[name]] == [False, False, True]


def test_only_confidences_two_deviations_below_the_mean_are_penalized_and_the_temperature_is_trained():
    logits = tf.constant([[6.0, 0, 0]] * 15 + [[0, 0.3, 0]])
    classes, confident_mask = assign_pseudo_labels(logits)
    assert classes.numpy().tolist() == [0] * 15 + [1]
    assert confident_mask.numpy().tolist() == [True] * 15 + [False]

    identity = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, kernel_initializer="identity")])
    model = mg.FixBi(identity, warm_up_steps=9)
    model.compile(keras.optimizers.SGD(0.1))
    logs = model.train_step({"source": logits, "target": logits, "labels": classes})
    confidence = np.exp(0.3 / 5) / (np.exp(0.3 / 5) + 2)
    np.testing.assert_allclose(logs["penalty_loss"], -2 * np.log(1 - confidence), rtol=1e-4)
    assert (model.temperatures.numpy() > 5).all()


def test_dann_features_maximize_the_domain_loss():
    baseline = build_network()
    # With a frozen head of zeros, the classification loss has no gradient in the features.
    head = baseline.layers[-1]
    head.set_weights([0 * weights for weights in head.get_weights()])
    model = mg.DANN(baseline, steps=1)
    model.critic.trainable = head.trainable = False
    model.compile(keras.optimizers.SGD(0.05))
    batches = tf.data.Dataset.from_tensors({**BATCH, "target": BATCH["target"] + 2}).repeat(10)
    losses = model.fit(batches, epochs=3, verbose=0).history["domain_loss"]
    assert losses == sorted(losses)


def test_the_labeller_trains_its_own_baseline_and_runs_past_the_warm_up():
    source, target = mg.read_labelled(samples.load_source()), mg.read_unlabelled(samples.load_target())
    trainer, settings = Trainer(), mg.LabellerSettings(steps=150, probe_steps=20, image_size=16)
    profile = create_profile(source, target, settings.model_copy(update={"name": "small"}), trainer)
    predictor = mg.FixBiLabeller(mg.FixBiSettings(baseline_steps=20, steps=40), profile).fit(source, target, trainer)
    for each in (predictor.baselines["dann"], predictor):
        assert np.mean(each(target).argmax(1) == samples.load_target()[1]) > 0.8
    assert [point["matching_loss"] > 0 for point in trainer.curves["fixbi"]] == [False, True]


def test_a_labeller_without_a_profile_selects_resnet_50_for_photographs(monkeypatch):
    def build_small_network(num_classes, image_size):
        image_sizes.append(image_size)
        images = keras.Input((8, 8, 3))
        return keras.Model(images, keras.layers.Dense(num_classes)(keras.layers.Flatten()(images)))

    image_sizes = []
    monkeypatch.setattr("middlegan_tf.profiling.profile.get_labelling_specs", lambda *_: [samples.TOY_BACKBONE])
    monkeypatch.setattr("middlegan_tf.labelling.fixbi.labeller.build_resnet_50", build_small_network)
    images, labels = samples.load_source()
    coloured = (images[..., None] * [1, 0.8, 0.5]).astype(np.uint8)
    assert mg.FixBiLabeller(mg.FixBiSettings(baseline_steps=1, steps=2))((coloured, labels), coloured).shape == (240, 3)
    assert image_sizes == [224]


def test_fixbi_accepts_a_resnet_50():
    model = mg.FixBi(build_resnet_50(3, 32), warm_up_steps=0)
    assert [round(each.count_params() / 1e6) for each in model.networks] == [24, 24]
    np.testing.assert_allclose(np.sum(model(tf.ones((2, 32, 32, 3))), 1), 1, atol=1e-3)

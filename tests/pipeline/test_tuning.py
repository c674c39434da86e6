import keras_tuner
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import middlegan_tf as mg
import samples
from middlegan_tf.pipeline.run_directory import RunDirectory
from middlegan_tf.settings import resolve_settings


def test_a_search_writes_its_best_trial_shares_stages_and_resumes(tmp_path):
    settings = samples.TINY_SETTINGS | samples.TOY_LABELLER_SETTINGS | samples.TOY_CLASSIFIER_SETTINGS
    # Without a closed-form head, and after so few steps, the trials' scores differ.
    settings |= {"classifier.ridge": 0, "classifier.steps": 3}
    arguments = (samples.load_source(), samples.load_target()[0], tmp_path)
    best_path = mg.tune(*arguments, trials=3, settings=settings)
    scores = {
        directory: RunDirectory(directory).read_history()["score"] for directory in (tmp_path / "trials").iterdir()
    }
    assert len(scores) == 3
    assert len(set(scores.values())) > 1
    assert not list(tmp_path.glob("trials/*/pseudo_labels.npz"))
    assert resolve_settings(best_path).classifier.steps == 3

    best_trial = max(scores, key=scores.get)
    events = EventAccumulator(str(tmp_path / "tensorboard/trials" / best_trial.name)).Reload()
    assert events.PluginTagToContent("hparams")
    assert "score" in events.Tags()["tensors"]

    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("trials/*/history.json")}
    expected_settings = resolve_settings(best_path)
    for name, (images, labels) in (("source", samples.load_source()), ("target", samples.load_target())):
        np.savez(tmp_path / f"{name}.npz", x_train=images, y_train=labels)
    domains = ("--source", tmp_path / "source.npz", "--target", tmp_path / "target.npz")
    result = samples.invoke_cli("tune", *domains, "--out", tmp_path, "--trials", 3, *samples.format_options(settings))
    assert result.stdout.strip() == str(best_path)
    assert resolve_settings(best_path) == expected_settings
    assert {path: path.stat().st_mtime_ns for path in modification_times} == modification_times

    # The best trial's settings, as the first trial of a user's own tuner, reproduce its score.
    model = mg.AdaptationHyperModel(*arguments[:2], tmp_path / "custom", best_path)
    tuner = keras_tuner.GridSearch(model, keras_tuner.Objective("score", "max"), 1, directory=tmp_path / "tuner")
    tuner.search(verbose=0)
    assert tuner.oracle.get_best_trials()[0].score == pytest.approx(scores[best_trial])


def test_too_small_a_target_is_refused(tmp_path):
    with pytest.raises(mg.InputError, match="at least 50 different"):
        mg.tune(samples.load_source(), samples.load_target()[0][:49], tmp_path)

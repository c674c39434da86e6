import re

import numpy as np

import middlegan_tf as mg
import samples


def test_the_demos_digits_are_installed_and_share_their_classes(demo_digits):
    source, target = demo_digits
    assert (len(source), len(target)) == (1797, 5000)
    assert source.class_names == target.class_names == tuple("0123456789")
    assert [np.ptp(domain.sample(50).images(domain.median_side)) for domain in (source, target)] == [255, 255]


def test_the_demo_command_beats_source_only_with_the_default_labeller_and_fakes(few_digits, tmp_path):
    # `labeller.name` and `fakes` stay unset, so the profile selects the labeller and the fakes are filtered.
    settings = {"labeller.steps": 120, "labeller.probe_steps": 40, "labeller.image_size": 16, "classifier.steps": 150}
    settings |= {"gan.steps": 40, "gan.width": 4, "gan.image_size": 16} | samples.TOY_CLASSIFIER_SETTINGS
    result = samples.invoke_cli("demo", "--out", tmp_path, *samples.format_options(settings))
    assert result.exit_code == 0, result.stderr
    before, after = map(float, re.findall(r"adaptation +([\d.]+)%", result.stdout))
    run = mg.Run(tmp_path)
    assert after > before + 10
    assert run.stage_accuracies(few_digits[1])["pseudo_labels"] > before / 100 + 0.15
    assert run.report["chosen"]["labeller_reason"].startswith("on held-out source images `small`")
    assert run.report["fakes"]["used"] < 10_000

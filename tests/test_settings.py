import re

import pytest

import samples
from middlegan_tf.errors import InputError
from middlegan_tf.settings import Settings, flatten_settings, resolve_settings


def test_later_layers_override_a_file_and_the_file_overrides_its_preset(tmp_path):
    (tmp_path / "a.toml").write_bytes('preset = "paper"\r\n[gan]\r\nsteps = 7\r\nwidth = 9\r\n'.encode("utf-8-sig"))
    settings = resolve_settings(tmp_path / "a.toml", {"gan.width": 3, "seed": None})
    assert (settings.gan.steps, settings.gan.width, settings.gan.per_class, settings.seed) == (7, 3, True, 0)


def test_a_toml_syntax_error_names_the_file_and_line(tmp_path):
    (tmp_path / "a.toml").write_text("seed = 1\nfakes = \n")
    with pytest.raises(InputError, match=r"a\.toml.*line 2"):
        resolve_settings(tmp_path / "a.toml")


def test_the_docs_list_every_setting():
    keys = re.findall(r"^\| `([\w.]+)` \|", (samples.ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    assert {key for key in keys if key.islower()} == set(flatten_settings(Settings().model_dump()))

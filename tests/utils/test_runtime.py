import pytest
import tensorflow as tf

from middlegan_tf.utils import runtime

GPU_DETAILS = {
    "P100": {"device_name": "P100", "compute_capability": (6, 0)},
    "T4": {"device_name": "T4", "compute_capability": (7, 5)},
    "A100": {"device_name": "A100", "compute_capability": (8, 0)},
    "unknown": {},
}


@pytest.mark.parametrize(
    ("visible_gpus", "expected"),
    [
        ([], "CPU, float32"),
        (["A100"], "GPU (A100), mixed_bfloat16"),
        (["T4", "T4"], "2 x GPU (T4), mixed_float16"),
        (["A100", "P100"], "GPU (A100), GPU (P100), float32"),
        (["unknown"], "GPU, float32"),
    ],
)
def test_the_precision_follows_the_visible_gpus(monkeypatch, visible_gpus, expected):
    monkeypatch.delenv("MIDDLEGAN_PRECISION", raising=False)
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: ["T4", "A100"])
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: visible_gpus)
    monkeypatch.setattr(tf.config.experimental, "get_device_details", GPU_DETAILS.get)
    assert runtime.describe_devices() == expected

import json
from pathlib import Path

import numpy as np

import samples


def test_training_on_two_replicas():
    script = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    results = json.loads(samples.run_python(script, Path(__file__).with_name("two_replicas.py")))

    assert len(results["updates"]) == 5
    for kind, result in results["updates"].items():
        assert result["update"] > 1e-3, kind
        assert result["difference"] < 1e-5, kind

    # A float16 overflow on the second replica alone skips the step, and halves the loss scale, on both.
    assert list(results["overflows"].values()) == [{"is_skipped": True, "scale_ratios": [0.5, 0.5]}] * 6

    trained, restored = results["fakes"]
    assert np.std(trained) > 0
    assert restored == trained

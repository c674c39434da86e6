import sys

import pytest
from PIL import Image

import samples


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is set through /proc")
def test_input_past_the_limits_is_refused_under_a_memory_limit(tmp_path):
    script = """
import pathlib, re, resource, sys
import numpy as np
import middlegan_tf as mg

mg.read_unlabelled(sys.argv[1] + "/small.png").images(8)
used = int(re.search(r"VmData:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**29,) * 2)
for read, data in (mg.read_unlabelled, sys.argv[1]), (mg.read_labelled, (np.zeros((5001, 8, 8), "B"), np.r_[:5001])):
    try:
        read(data)
    except mg.InputError as error:
        print(error)
"""
    samples.create_scene().save(tmp_path / "small.png")
    # A blank scan of 400 megapixels, which would take 1.6 GB once decoded.
    Image.new("1", (20_000, 20_000)).save(tmp_path / "oversized.png", compress_level=1)
    output = samples.run_python(script, tmp_path)
    assert "oversized.png: Image size (400000000 pixels) exceeds limit" in output
    assert "5001 classes, and the limit is 5000" in output

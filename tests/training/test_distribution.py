import json
import os
import re
import socket
import subprocess
import sys

import middlegan_tf as mg
import samples
from middlegan_tf.training.distribution import compute_resume_digests

# The command line, with the backbone that trains in seconds. It logs the size of every batch of features.
WORKER_SCRIPT = """
import sys, samples
from middlegan_tf.models.feature_cache import View

samples.mg.register_backbone(samples.TOY_BACKBONE)
apply_view = View.__call__
View.__call__ = lambda view, images: print("batch size", len(images), file=sys.stderr) or apply_view(view, images)
samples.app()
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_two_workers_divide_the_features_and_train_an_accurate_model_that_only_the_chief_writes(tmp_path):
    source = samples.write_class_directories(tmp_path / "source", *samples.load_source(), "012")
    target = samples.write_class_directories(tmp_path / "target", *samples.load_target(), "012")
    settings = {"labeller.name": "features", "labeller.backbone": "toy", "gan.steps": 4}
    options = samples.format_options(samples.SHORT_SETTINGS | samples.TOY_CLASSIFIER_SETTINGS | settings)
    command = [sys.executable, "-c", WORKER_SCRIPT, "adapt", "--source", source, "--target", target, "--out", "run"]
    python_path = os.pathsep.join([str(samples.ROOT), str(samples.ROOT / "tests")])
    cluster, workers = {"worker": [f"127.0.0.1:{find_free_port()}" for _ in range(2)]}, []
    for index in range(2):
        (directory := tmp_path / str(index)).mkdir()
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        environment = os.environ | {"TF_CONFIG": config, "PYTHONPATH": python_path}
        environment["MIDDLEGAN_CACHE"] = str(tmp_path / f"cache-{index}")
        with (tmp_path / f"{index}.log").open("w") as log:
            workers.append(
                subprocess.Popen(command + options, cwd=directory, env=environment, stdout=subprocess.PIPE, stderr=log)
            )
    try:
        outputs = [worker.communicate(timeout=400)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0], [log.read_text() for log in tmp_path.glob("*.log")]
    run = mg.Run(tmp_path / "0/run")
    assert json.loads(outputs[0])["verdict"] == run.verdict
    assert run.evaluate(target)["accuracy"] > 0.8
    assert outputs[1] == b""
    assert not list((tmp_path / "1").iterdir())
    logs = [(tmp_path / f"{index}.log").read_text() for index in range(2)]
    # Half of the 390 images, and of at most 60 flips, 96 crops, 60 fakes and 23 blank frames.
    assert all(195 <= sum(map(int, re.findall(r"batch size (\d+)", log))) <= 320 for log in logs)
    assert re.findall(r"^\[\d+/12] ([\w -]+) \(", logs[0], re.MULTILINE) == list(run.report["seconds"])


def test_workers_distinguish_checkpoints_of_equal_size(tmp_path):
    for name in ("first", "second"):
        (tmp_path / name / "checkpoints").mkdir(parents=True)
        (tmp_path / name / "checkpoints/gan-0.weights.h5").write_text(name[:4])
    assert compute_resume_digests(tmp_path / "first") != compute_resume_digests(tmp_path / "second")

import gc
import os
import shutil
import tempfile

# Before TensorFlow is imported. These match what the command line sets, so both give the same numbers.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    # A worker has about one core, and idle threads of a larger pool would spin on it.
    os.environ |= {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "2", "OMP_NUM_THREADS": "1"}
os.environ["MIDDLEGAN_CACHE"] = CACHE = tempfile.mkdtemp(prefix="middlegan-cache-")
os.environ["TFDS_DATA_DIR"] = f"{CACHE}/tfds"

import filelock
import hypothesis
import keras
import pytest

import middlegan_tf as mg
import samples
from middlegan_tf import demo
from middlegan_tf.utils import runtime

# Tracing allocates many long-lived objects. At the default threshold of 700, scanning them takes a tenth of its time.
gc.set_threshold(100_000)
mg.tune_process()
mg.register_backbone(samples.TOY_BACKBONE)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """One worker gets the tests of the shared run first, so that the other does not wait while it is trained."""
    items.sort(key=lambda item: "workspace" not in item.fixturenames)


def pytest_unconfigure():
    shutil.rmtree(CACHE, ignore_errors=True)


@pytest.fixture(autouse=True)
def seeded_initializers():
    """Layers that a test builds start alike in every run, whichever tests came before."""
    with runtime.seed_initializers(0):
        yield


@pytest.fixture(scope="session")
def workspace(tmp_path_factory, worker_id):
    """A directory with `source`, `target` and the finished `run` between them, made once for all workers."""
    base = tmp_path_factory.getbasetemp()
    directory = (base if worker_id == "master" else base.parent) / "shared"
    with filelock.FileLock(f"{directory}.lock"):
        if not directory.exists():
            samples.write_class_directories(directory / "source", *samples.load_source(), samples.CLASS_NAMES)
            samples.write_class_directories(directory / "target", *samples.load_target(), samples.CLASS_NAMES)
        mg.adapt(directory / "source", directory / "target", directory / "run", settings=samples.SHORT_SETTINGS)
    return directory


@pytest.fixture(scope="session")
def run(workspace):
    return mg.Run(workspace / "run")


@pytest.fixture(scope="session")
def demo_digits():
    return demo.digits()


@pytest.fixture
def few_digits(demo_digits, monkeypatch):
    """Makes `demo.digits` return 600 images of each domain."""
    domains = tuple(domain.sample(600) for domain in demo_digits)
    monkeypatch.setattr(demo, "digits", lambda: domains)
    return domains


@pytest.fixture
def global_policy():
    """Sets Keras's global dtype policy for one test."""
    yield keras.config.set_dtype_policy
    keras.config.set_dtype_policy("float32")

"""The benchmark's tasks: the paper's 24, with the accuracy that it reports, and the suite of shifts."""

import dataclasses
from collections.abc import Sequence

from middlegan_tf.errors import InputError
from middlegan_tf.experiments.scenarios import SCENARIOS

# The paper names MNIST <-> USPS among its tasks but gives no accuracies for them.
_PAPER_ACCURACIES: dict[str, dict[str, float | None]] = {
    "digits": {"usps-mnist": None, "mnist-usps": None, "svhn-mnist": 99.5, "mnist-svhn": 99.9},
    "objects": {"cifar10-stl10": 89.5, "stl10-cifar10": 98.7},
    "office31": {
        "amazon-webcam": 92.4,
        "amazon-dslr": 94.1,
        "dslr-webcam": 100.0,
        "dslr-amazon": 84.9,
        "webcam-amazon": 83.5,
        "webcam-dslr": 100.0,
    },
    "office-home": {
        "product-art": 65.0,
        "art-product": 86.9,
        "clipart-art": 63.3,
        "art-clipart": 78.2,
        "real-art": 66.2,
        "art-real": 76.8,
        "product-clipart": 73.8,
        "clipart-product": 86.4,
        "real-product": 86.1,
        "product-real": 71.5,
        "real-clipart": 75.2,
        "clipart-real": 73.7,
    },
}


_LABEL_SHIFTS = ("skewed", "partial", "fifty", "same", "dominant")
_CAMERA_SHIFTS = ("blur", "colour-cast", "noise", "zoom")
# The tasks that the defaults are chosen on. They are always scored held-out.
SHIFT_SUITES = {
    "shifts-digits": [
        *_PAPER_ACCURACIES["digits"],
        "mnist-mnistm",
        "usps-mnist:skewed-partial",
        *(f"mnist-usps:{scenario}" for scenario in _LABEL_SHIFTS + _CAMERA_SHIFTS),
    ],
    "shifts-photographs": [
        "photo-sketch",
        "studio-landfill",
        *_PAPER_ACCURACIES["office31"],
        *_PAPER_ACCURACIES["objects"],
        *(f"dslr-amazon:{scenario}" for scenario in _LABEL_SHIFTS),
        *(f"amazon-dslr:{scenario}" for scenario in _CAMERA_SHIFTS),
    ],
}
SHIFT_SUITES["shifts"] = [name for names in SHIFT_SUITES.values() for name in names]
_PAPER_TASKS = {name: accuracy for tasks in _PAPER_ACCURACIES.values() for name, accuracy in tasks.items()}
SUITES = {
    **{suite: list(tasks) for suite, tasks in _PAPER_ACCURACIES.items()},
    "all": list(_PAPER_TASKS),
    **SHIFT_SUITES,
}
_DOMAIN_PAIRS = list(dict.fromkeys(name.partition(":")[0] for names in SUITES.values() for name in names))


@dataclasses.dataclass(frozen=True)
class Task:
    """Two data sets, a key of `SCENARIOS` or "", and the paper's accuracy if it gives one."""

    source: str
    target: str
    scenario: str
    paper: float | None

    @property
    def name(self) -> str:
        return f"{self.source}-{self.target}" + f":{self.scenario}" * bool(self.scenario)


def select_tasks(names: Sequence[str]) -> list[Task]:
    """The tasks that the names of tasks and suites mean, each once."""
    task_names = (task_name for name in names for task_name in SUITES.get(name.lower(), [name]))
    return list(dict.fromkeys(map(parse_task, task_names)))


def parse_task(name: str) -> Task:
    """The task `SOURCE-TARGET` or `SOURCE-TARGET:SCENARIO`."""
    pair, _, scenario = name.lower().partition(":")
    if pair not in _DOMAIN_PAIRS or (scenario and scenario not in SCENARIOS):
        raise InputError(
            f"{name!r} is not a benchmark. Suites: {', '.join(SUITES)}. Experiments: table1, figure2. "
            f"Tasks: {', '.join(_DOMAIN_PAIRS)}. Scenarios, as TASK:SCENARIO: {', '.join(SCENARIOS)}."
        )
    source, target = pair.split("-")
    return Task(source, target, scenario, _PAPER_TASKS.get(name.lower()))

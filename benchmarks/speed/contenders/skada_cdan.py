"""SKADA's CDAN. Arguments: those of `timing.parse_peer_arguments`."""

import numpy as np
import skorch
import torch
from skada.deep import CDAN

from benchmarks.speed.contenders import timing
from benchmarks.speed.contenders.torch_networks import BATCH_SIZE, FEATURE_COUNT, load_task, set_learning_rate

arguments = timing.parse_peer_arguments()
task, network = load_task(arguments.task)


class CurveCallback(skorch.callbacks.Callback):
    def on_batch_end(self, *_: object, **__: object) -> None:
        curve.on_step_end()


dimensions = {"num_features": FEATURE_COUNT, "n_classes": network.head.out_features}
training_options = {
    # Its sampler drops an incomplete batch, so a smaller source would never give a step.
    "batch_size": min(BATCH_SIZE, len(task["source"])),
    "max_epochs": 10**6,
    "optimizer": torch.optim.Adam,
    "optimizer__fused": True,
    "lr": timing.LEARNING_RATE,
    "train_split": None,
}
target_count = len(task["target"])
model = CDAN(
    network, "backbone", arguments.weight, **dimensions, **training_options, callbacks=[CurveCallback()], verbose=0
)
curve = timing.AccuracyCurve(
    arguments.interval, lambda: network.compute_accuracy(task), lambda rate: set_learning_rate([model.optimizer_], rate)
)
model.fit(
    torch.cat([task["source"], task["target"]]).numpy(),
    np.r_[task["labels"], np.full(target_count, -1)],
    sample_domain=np.repeat([1, -2], [len(task["source"]), target_count]),
)

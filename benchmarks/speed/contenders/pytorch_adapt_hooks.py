"""pytorch-adapt. Arguments: those of `timing.parse_peer_arguments`, with the method "MCC", "DANN+MCC" or "ATDOC"."""

import torch
from pytorch_adapt.hooks import ATDOCHook, ClassifierHook, DANNHook, MCCHook
from pytorch_adapt.layers import MCCLoss
from pytorch_adapt.models import Discriminator

from benchmarks.speed.contenders import timing
from benchmarks.speed.contenders.torch_networks import BATCH_SIZE, FEATURE_COUNT, load_task, set_learning_rate

arguments = timing.parse_peer_arguments()
task, network = load_task(arguments.task)
models = {"G": network.backbone, "C": network.head, "D": Discriminator(FEATURE_COUNT, FEATURE_COUNT)}
optimizers = [torch.optim.Adam(model.parameters(), timing.LEARNING_RATE, fused=True) for model in models.values()]
# The temperature of Jin et al. (2020).
weight, mcc_loss, cross_entropy = arguments.weight, MCCLoss(T=2.5), torch.nn.CrossEntropyLoss(reduction="none")
if arguments.method == "MCC":
    hook = ClassifierHook(optimizers, post=[MCCHook(loss_fn=lambda logits: weight * mcc_loss(logits))])
elif arguments.method == "DANN+MCC":
    hook = DANNHook(optimizers, post_g=[MCCHook(loss_fn=mcc_loss)], gradient_reversal_weight=weight)
else:
    dimensions = (len(task["target"]), FEATURE_COUNT, network.head.out_features)
    atdoc = ATDOCHook(*dimensions, loss_fn=lambda logits, labels: weight * cross_entropy(logits, labels))
    hook = ClassifierHook(optimizers, post=[atdoc])
domains = {"src_domain": torch.zeros(BATCH_SIZE), "target_domain": torch.ones(BATCH_SIZE)}
curve = timing.AccuracyCurve(
    arguments.interval, lambda: network.compute_accuracy(task), lambda rate: set_learning_rate(optimizers, rate)
)
while True:
    source_indices, target_indices = (torch.randint(len(task[name]), (BATCH_SIZE,)) for name in ("source", "target"))
    source = {"src_imgs": task["source"][source_indices], "src_labels": task["labels"][source_indices]}
    target = {"target_imgs": task["target"][target_indices], "target_sample_idx": target_indices}
    hook({**models, **domains, **source, **target})
    curve.on_step_end()

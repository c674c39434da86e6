"""SigLIP's features of a task's photographs. Arguments: the task's file, the weights' directory, the file to write."""

import sys
import time

import numpy as np
import torch

from benchmarks.speed.contenders import timing

# PyTorch's import is timed in the process that trains on the features.
start_time = time.perf_counter()

from transformers import SiglipVisionModel  # noqa: E402

BATCH_SIZE = 8
task, network = dict(np.load(sys.argv[1])), SiglipVisionModel.from_pretrained(sys.argv[2])
with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=timing.has_bfloat16()):
    for name in ("source", "target", "test"):
        if name == "test":
            task["feature_seconds"] = time.perf_counter() - start_time
        batches = torch.from_numpy(task[name]).permute(0, 3, 1, 2).split(BATCH_SIZE)
        task[name] = torch.cat([network(batch / 127.5 - 1).pooler_output for batch in batches]).float().numpy()
np.savez(sys.argv[3], **task)

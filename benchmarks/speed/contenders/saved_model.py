"""A SavedModel in a session, as TF Serving runs it. Arguments: its path, a JPEG, batch size, calls per round."""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.speed.contenders import timing

directory, jpeg, batch_size, call_count = sys.argv[1:]
with tf.compat.v1.Session(graph=tf.Graph()) as session:
    signature = tf.compat.v1.saved_model.load(session, ["serve"], directory).signature_def["serving_default"]
    feed = {signature.inputs["image_bytes"].name: np.array([Path(jpeg).read_bytes()] * int(batch_size), object)}
    output = signature.outputs["probabilities"].name
    np.save(Path(directory, "probabilities.npy"), session.run(output, feed)[0])
    timing.run_rounds(lambda: session.run(output, feed), int(call_count))

"""`MiddleGAN` with the paper's networks. Arguments: the image size, and steps per round."""

import sys

import tensorflow as tf

import middlegan_tf as mg
from benchmarks.speed.contenders import timing

size, steps = map(int, sys.argv[1:])
gan = mg.MiddleGAN(None, (size, size, 3), width=64, batch_norm=True, equalise=False)
gan.compile()
batch = {name: tf.random.uniform((64, size, size, 3), -1, 1) for name in ("source", "target")}
timing.run_rounds(lambda: gan.train_on_batch(batch), steps)

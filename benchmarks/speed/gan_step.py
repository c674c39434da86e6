"""One training step of the GAN, with the paper's networks."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.harness import Contender, Result, compare_with_fastest, time_interleaved

# By image size.
STEPS_PER_ROUND = {32: 10, 64: 2}


def run_benchmark(_: Path | None) -> Iterator[Result]:
    for size, steps in STEPS_PER_ROUND.items():
        stock = {"float32": Contender("gan_keras", (size, steps))}
        tuned = {mode: Contender("gan_torch", (size, steps, mode), "torch") for mode in ("channels-last", "compiled")}
        seconds = time_interleaved({"middlegan": Contender("gan_middlegan", (size, steps)), **stock, **tuned})
        for benchmark, peers in (("gan_step_keras", stock), ("gan_step_pytorch", tuned)):
            peer_seconds = {name: seconds[name] for name in peers}
            yield compare_with_fastest(benchmark, f"{size} px", seconds["middlegan"], peer_seconds)

"""Fine-tuning InceptionV3 on digits, to the accuracy of stock Keras."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.contenders.timing import has_bfloat16
from benchmarks.speed.harness import Contender, Result

STOCK_STEP_COUNT, STEP_COUNTS = 80, (40, 60, 80, 120, 180)
# About the standard error on the 1,000 test images.
ACCURACY_TOLERANCE = 0.005


def run_benchmark(_: Path | None) -> Iterator[Result]:
    # Without AVX-512, stock InceptionV3 trains faster without oneDNN.
    environment = {"TF_ENABLE_ONEDNN_OPTS": str(int(has_bfloat16()))}
    (stock,) = Contender("fine_tuning", ("stock", STOCK_STEP_COUNT), environment=environment).run()
    for mode in ("adapt", "fit"):
        for step_count in STEP_COUNTS:
            (measured,) = Contender("fine_tuning", (mode, step_count)).run()
            if is_accurate := round(stock["accuracy"] - measured["accuracy"], 6) <= ACCURACY_TOLERANCE:
                break
        middlegan, peer = (f"{each['seconds']:.0f} s, {each['accuracy']:.1%}" for each in (measured, stock))
        case = f"through `{mode}`, {step_count} steps"
        yield Result("classifier", case, middlegan, peer, [is_accurate * stock["seconds"] / measured["seconds"]])

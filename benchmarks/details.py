"""Whether the defaults preserve a detail that separates the classes: colour alone, orientation alone, or a small mark.

Each task paints two new classes on STL-10's photographs. The target is other photographs through a simulated camera.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy import ndimage

import middlegan_tf as mg
from middlegan_tf.experiments import datasets
from middlegan_tf.experiments.tables import format_markdown, format_percent

IMAGES_PER_SPLIT, MARK_SIZE, PATCH_SIZE = 240, 7, 32


def paint_detail(task: str, image: np.ndarray, label: int, rng: np.random.Generator) -> np.ndarray:
    image = image.copy()
    size = MARK_SIZE if task == "mark" else PATCH_SIZE
    top, left = rng.integers(len(image) - size, size=2)
    patch = image[top : top + size, left : left + size]
    if task == "colour":
        patch[:] = (190, 60, 60) if label else (60, 190, 60)
    elif task == "orientation":
        # An arrowhead that points left or right.
        rows, columns = np.indices((size, size))
        patch[(columns if label else size - 1 - columns) >= 2 * np.abs(rows - size // 2)] = 255
    elif label:
        patch[:] = 0
        patch[size // 2], patch[:, size // 2] = 255, 255
    return image


def simulate_camera(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply blur, a gamma curve, a colour cast, lower contrast and Gaussian noise."""
    levels = (ndimage.gaussian_filter(images / 255, (0, 0.7, 0.7, 0)) ** 1.3) * (0.85, 0.75, 0.6) + 0.1
    return (255 * (levels + rng.normal(0, 0.02, images.shape))).clip(0, 255).astype(np.uint8)


def run_task(task: str, photographs: np.ndarray, output_directory: Path, preset: str) -> list[str]:
    """Adapt on `task`, and return its table row."""
    rng, labels = np.random.default_rng(0), np.arange(IMAGES_PER_SPLIT) % 2
    source, target, test = (
        np.array([paint_detail(task, image, int(label), rng) for image, label in zip(split, labels, strict=True)])
        for split in np.split(photographs, 3)
    )
    target, test = simulate_camera(target, rng), simulate_camera(test, rng)
    run = mg.adapt((source, labels), target, output_directory / preset / task, preset=preset, fakes=0)
    accuracies = [*run.stage_accuracies((target, labels)).values(), run.evaluate((test, labels))["accuracy"]]
    chosen = run.report["chosen"]
    return [task, chosen["labeller"], ", ".join(chosen["invariances"]), *(format_percent([a]) for a in accuracies)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=("colour", "orientation", "mark"))
    parser.add_argument("--data", type=Path, required=True, help="Local copies, as for `middlegan benchmark`.")
    parser.add_argument("--out", type=Path, default=Path("build/details"), help="The parent directory of the runs.")
    parser.add_argument("--preset", default="default")
    arguments = parser.parse_args()
    mg.tune_process()
    photographs = datasets.load_dataset("stl10", "test", arguments.data).sample(3 * IMAGES_PER_SPLIT).images(96)
    header = ["classes differ by", "labeller", "invariances", "source only", "pseudo-labels", "final, held-out"]
    rows = [run_task(task, photographs, arguments.out, arguments.preset) for task in arguments.tasks]
    print(format_markdown(header, rows))

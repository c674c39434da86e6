"""The quality of the default fakes of photographs, and InceptionV3's held-out accuracy with and without them."""

import argparse
from pathlib import Path

import numpy as np
from sklearn.preprocessing import normalize

import middlegan_tf as mg
from middlegan_tf.classifier.config import create_backbone
from middlegan_tf.data.inputs import Inputs
from middlegan_tf.evaluation.fake_metrics import compute_kid
from middlegan_tf.experiments.splits import load_splits
from middlegan_tf.experiments.tables import format_markdown
from middlegan_tf.experiments.tasks import Task, select_tasks
from middlegan_tf.labelling.registry import create_labeller
from middlegan_tf.models.feature_cache import CachedFeatures
from middlegan_tf.pipeline import fake_stages, stages
from middlegan_tf.pipeline.identity import compute_run_identity
from middlegan_tf.pipeline.run_directory import RunDirectory
from middlegan_tf.pipeline.training_data import prepare_data
from middlegan_tf.settings import Settings

DEFAULT_TASKS = ["office31", "photo-sketch", "studio-landfill", "photo-sketch:fifty", "dslr-amazon:fifty"]
LABELLED_FAKE_COUNT, KID_SAMPLE_SIZE = 64, 500


def measure_task(task: Task, data_directory: Path, directory: RunDirectory) -> dict[str, str]:
    """One row of the table."""
    splits, settings = load_splits(task, data_directory, held_out=True), Settings()
    inputs = Inputs.read(splits.source, splits.target.unlabelled(), aspect=settings.aspect)
    with directory.acquire_lock(compute_run_identity("benchmark", settings, inputs)):
        if "row" in directory.read_history():
            return directory.read_history()["row"]
        data = prepare_data(inputs, settings.seed)
        profile = stages.profile_data(data, settings, directory)
        data = stages.detect_unknown(data, profile, settings, directory)
        pseudo_labels = stages.label_target(create_labeller(settings, profile), data, profile, settings.seed, directory)
        assessor = fake_stages.create_fake_assessor(pseudo_labels, profile, settings)
        fakes = fake_stages.generate_fakes(data.source, assessor, profile, settings, directory)
        selected = fake_stages.filter_fakes(fakes, assessor, profile, settings, directory)

        quality, sample = directory.read_history()["fakes"]["quality"], fakes.sample(LABELLED_FAKE_COUNT)
        features = CachedFeatures(create_backbone(settings.classifier, settings.seed))
        size = assessor.translation_config.image_size
        fake_features, *real_features = (
            normalize(np.hstack([normalize(layer) for layer in features.backbone.split_features(features(each, size))]))
            for each in (domain.sample(KID_SAMPLE_SIZE) for domain in (fakes, assessor.source, assessor.target))
        )
        kids = [*(compute_kid(fake_features, each) for each in real_features), compute_kid(*real_features)]
        last_kids = [quality[f"kid_{name}"] for name in ("to_source", "to_target", "between_domains")]
        row = {
            "task": task.name,
            "class kept, SigLIP": f"{np.mean(profile.source_only(sample).argmax(1) == sample.labels):.0%}",
            "class kept, InceptionV3": f"{quality['class_fidelity']:.0%}",
            "KID, all modules": ", ".join(f"{kid:.2f}" for kid in kids),
            "KID, last module": ", ".join(f"{kid:.2f}" for kid in last_kids),
            "fakes used": str(len(selected or ())),
        }
        for column, added in (("without", None), ("with", selected)):
            predictor = stages.select_classifier(pseudo_labels, added, profile, settings, None, directory).predictor
            correct = predictor(splits.test).argmax(1) == splits.test.labels
            row[column] = f"{100 * np.average(correct, weights=splits.test_weights):.1f}"
        directory.update_history("row", row)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=DEFAULT_TASKS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("build/fakes"))
    arguments = parser.parse_args()
    mg.tune_process()
    rows = [
        measure_task(task, arguments.data, RunDirectory(arguments.out / task.name.replace(":", "-")))
        for task in select_tasks(arguments.tasks)
    ]
    print(format_markdown(list(rows[0]), [list(row.values()) for row in rows]))
    print("\nEach KID is from the fakes to the source, from the fakes to the target, and between the domains.")


if __name__ == "__main__":
    main()

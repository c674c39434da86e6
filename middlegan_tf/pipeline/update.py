"""`update`: the next version of a run, from new labels or new target images."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from middlegan_tf.data.domain import Domain, LabelledDomain
from middlegan_tf.data.inputs import Inputs, append_new_images, read_training_labels
from middlegan_tf.data.pixels import DecodingConfig
from middlegan_tf.data.readers import read_labelled, read_unlabelled
from middlegan_tf.data.target_labels import list_label_names
from middlegan_tf.errors import InputError
from middlegan_tf.labelling.base import Labeller
from middlegan_tf.labelling.function import LookupLabeller
from middlegan_tf.pipeline import suggestions, versions
from middlegan_tf.pipeline.evaluation import read_evaluation_set
from middlegan_tf.pipeline.execution import run_stages
from middlegan_tf.pipeline.identity import compute_run_identity
from middlegan_tf.pipeline.input_record import InputRecord, describe_labels, list_locations
from middlegan_tf.pipeline.job import Job, wrap_labeller
from middlegan_tf.pipeline.migrations import migrate_settings
from middlegan_tf.pipeline.run_directory import RunDirectory
from middlegan_tf.training import distribution
from middlegan_tf.utils import progress
from middlegan_tf.utils.files import create_staging_directory, write_atomically

# The checkpoints that depend on the source alone.
SOURCE_CHECKPOINT_PREFIX = "probe_"


def update_run(path: Path, earlier: Job | None, source: Any, target: Any, target_labelled: Any, labeller: Any) -> Job:
    """Commit the next version of the run at `path`, if its inputs have changed. `earlier` has any images in memory."""
    root, strategy = RunDirectory(path), distribution.get_strategy()
    if strategy.cluster_resolver:
        raise InputError("`update` runs on one machine. Unset TF_CONFIG.")
    with root.acquire_lock({}):
        pending = RunDirectory(root.pending_version, path)
        # It may have been published already.
        if pending.report_json.exists():
            versions.commit_version(pending)
        latest, record = versions.open_latest_version(path), InputRecord.read(root.inputs)
        job = _create_job(latest, record, earlier, source, target, target_labelled, labeller)
        is_unchanged = latest.suggestions.exists() and not latest.list_differences(job.inputs.identity())
        if not is_unchanged:
            job.decode_images()
        # From here on the new labels and locations are safe, and an `update` without arguments resumes.
        job.record.write(root.inputs)
        identity = compute_run_identity("update", job.settings, job.inputs)
        if is_unchanged:
            progress.log_message("The images and labels are those of the latest version, so there is nothing to do.")
            versions.mirror_latest_version(path)
            return job
        if pending.settings.exists() and pending.list_differences(identity):
            # The rename removes it at once, so that a kill leaves no part of it.
            with create_staging_directory(path) as staging_directory:
                pending.path.rename(staging_directory / pending.path.name)
        with pending.acquire_lock(identity):
            _reuse_training(latest, pending, job.inputs)
            run_stages(job, strategy, pending)
        versions.commit_version(pending)
    return job


def read_target(latest: RunDirectory, record: InputRecord, earlier: Job | None, new_images: Any = None) -> Domain:
    """The run's target as it is now, with `new_images`. Their locations are added to `record`."""
    new_locations = list_locations(new_images)
    unlocated = [] if new_images is None or new_locations else [read_unlabelled(new_images)]
    is_complete = not record.has_unlocated_target
    if record.has_unlocated_target and earlier:
        unlocated = [earlier.inputs.target, *unlocated]
    locations, cause = list(dict.fromkeys(record.target + new_locations)), "it was passed in memory"
    try:
        located = _read_locations(locations)
    except InputError as error:
        locations, is_complete, cause = new_locations, False, str(error).rstrip(".")
        located = _read_locations(locations)
    domains = [*located, *unlocated]
    target = append_new_images(*domains) if domains else None
    earlier_digests = np.setdiff1d(latest.read_target_digests(), np.array(list(record.labels), np.uint64))
    if not target or not (is_complete or np.isin(earlier_digests, target.digests).all()):
        raise InputError(
            f"The run's target is not available: {cause}. Pass all its images to `update` as `target` (--target)."
        )
    record.target, record.has_unlocated_target = locations, bool(unlocated)
    return target


def _read_locations(locations: Sequence[str]) -> list[Domain]:
    """One domain or none. A file that several locations contain appears once."""
    if not locations:
        return []
    domain = read_unlabelled(list(locations))
    keys = [f"{name} {digest}" for name, digest in zip(domain.names, domain.digests, strict=True)]
    return [domain.subset(np.sort(np.unique(keys, return_index=True)[1]))]


def _create_job(
    latest: RunDirectory,
    record: InputRecord,
    earlier: Job | None,
    source: Any,
    target: Any,
    target_labelled: Any,
    labeller: Any,
) -> Job:
    stored = latest.read_settings()
    settings, class_names = migrate_settings(stored["settings"]), stored["class_names"]
    if source is not None:
        record.source = list_locations(source)
    elif (source := record.source or (earlier and earlier.inputs.source)) is None:
        raise InputError("The run does not record where its source is. Pass it again as `source` (--source).")
    source = read_labelled(source).align_classes(class_names)
    new_labelled = None if target_labelled is None else _add_labels(latest, record, target_labelled)
    target = read_target(latest, record, earlier, target)
    candidates = [target, earlier.inputs.merge_labelled_target().target if earlier else None, new_labelled]
    if len(record.labels) < (labelled_count := stored["target_labelled"]["images"]):
        raise InputError(
            f"The run was trained with {labelled_count} labelled target images, whose labels it does not record. "
            "Pass them again as `target_labelled` (--target-labelled)."
        )
    inputs = Inputs.read(source, target, _find_labelled_images(record, candidates, class_names), settings.aspect)
    validation = earlier.validation if earlier else None
    try:
        if record.validation:
            validation = read_evaluation_set(record.validation, class_names, "The validation images")
            validation = validation.with_decoding(inputs.target.store.decoding)
    except InputError as error:
        progress.log_message(f"{error} This version is not validated. Run `middlegan evaluate` on it.")
    custom_labeller = wrap_labeller(labeller, inputs)[0]
    if stored["chosen"]["labeller"] == "given" and not custom_labeller:
        custom_labeller = _create_stored_labeller(latest, inputs)
    explicit_keys = stored.get("explicit_settings", [])
    return Job(inputs, settings, explicit_keys, custom_labeller, validation, record, latest)


def _add_labels(latest: RunDirectory, record: InputRecord, specification: Any) -> Domain:
    """Add labels to `record`, over any earlier ones of the same images, and return the images."""
    stored = latest.read_settings()
    # The digest of a float or 16-bit array depends on its decoding, and a few images may suggest another one.
    domain = read_training_labels(specification, stored["class_names"]).with_decoding(
        DecodingConfig(**stored["decoding"])
    )
    digests = suggestions.resolve_digests(domain)
    labels, random_mask = describe_labels(domain), suggestions.find_random_sample(latest, digests)
    for own_digest, digest, is_random in zip(domain.digests.tolist(), digests.tolist(), random_mask, strict=True):
        was_random = digest in record.labels and record.labels[digest].is_random
        record.labels[digest] = dataclasses.replace(labels[own_digest], is_random=bool(is_random) or was_random)
    return domain


def _find_labelled_images(
    record: InputRecord, candidates: Sequence[Domain | None], class_names: Sequence[str]
) -> LabelledDomain | None:
    """The images of `record.labels`, from `candidates` or else from their recorded paths."""
    domain = append_new_images(*filter(None, candidates))
    found = set(domain.digests.tolist())
    paths = [
        label.path for digest, label in record.labels.items() if digest not in found and Path(label.path).is_file()
    ]
    domain = append_new_images(domain, *_read_locations(paths))
    labelled = domain.subset(np.isin(domain.digests, np.array(list(record.labels), np.uint64)))
    if missing_count := len(record.labels) - len(set(labelled.digests.tolist())):
        progress.log_message(f"{missing_count} labelled images were not found. Their labels are kept, but not used.")
    names = list_label_names(class_names)
    indices = [names.index(record.labels[digest].label) for digest in labelled.digests.tolist()]
    return labelled.with_labels(indices, names) if indices else None


def _create_stored_labeller(latest: RunDirectory, inputs: Inputs) -> Labeller:
    """The user's labeller, as far as the run holds its output."""
    digests, stored = latest.read_target_digests(), latest.read_pseudo_labels()
    if not np.isin(inputs.target.digests, digests).all():
        raise InputError("The run has your own labeller, which must label the new images. Pass it as `labeller`.")
    return LookupLabeller(digests, stored.get("before_labels", stored["pseudo_labels"]))


def _reuse_training(latest: RunDirectory, pending: RunDirectory, inputs: Inputs) -> None:
    """Give `pending` the GAN and the finished checkpoints that its changes do not affect."""
    changed = {re.split("[. ]", change)[0] for change in latest.list_differences(inputs.identity())}
    if "source" in changed:
        return
    prefix = SOURCE_CHECKPOINT_PREFIX if changed & {"target", "decoding"} else ""
    checkpoints = [path for path in latest.checkpoints.glob("*") if path.name.startswith(prefix)]
    for path in (*latest.gans.glob("[!.]*"), *checkpoints):
        with write_atomically(pending.path / path.relative_to(latest.path)) as temporary_path:
            versions.link_files(path, temporary_path)

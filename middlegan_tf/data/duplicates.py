"""Detection of identical images that have different labels."""

import numpy as np

from middlegan_tf.data.domain import LabelledDomain
from middlegan_tf.errors import InputError
from middlegan_tf.utils import progress

# Published data sets have isolated conflicts. More than these fractions of a class's or of the domain's distinct
# images result from a copied directory, or from a list with several labels per image.
MAX_CLASS_CONFLICT_FRACTION, MAX_DOMAIN_CONFLICT_FRACTION = 0.5, 0.1
MAX_REPORTED_CONFLICT_COUNT = 10


def validate_duplicates(domain: LabelledDomain, allows_isolated_conflicts: bool = True) -> None:
    """Refuse systematic label conflicts between identical images, and report isolated ones on stderr."""
    unique_digests, image_indices = np.unique(domain.digests, return_inverse=True)
    # One row per distinct combination of an image and a label, sorted by image.
    pairs, rows = np.unique(np.stack([image_indices, domain.labels], 1), axis=0, return_index=True)
    label_counts = np.bincount(pairs[:, 0])
    conflicts = np.flatnonzero(label_counts > 1)
    if not len(conflicts):
        return
    names, lines = domain.names, []
    for image_index in conflicts[:MAX_REPORTED_CONFLICT_COUNT]:
        copies = [
            f"{names[row]} ({domain.class_names[domain.labels[row]]})" for row in rows[pairs[:, 0] == image_index]
        ]
        lines.append(f"\n  {copies[0]} and {copies[1]} are the same image, with different labels")
    message = f"{len(conflicts)} of {len(unique_digests)} distinct images have more than one label"
    class_conflict_counts = np.bincount(pairs[:, 1], label_counts[pairs[:, 0]] > 1)
    class_limits = np.maximum(1, MAX_CLASS_CONFLICT_FRACTION * np.bincount(pairs[:, 1]))
    domain_limit = max(MAX_REPORTED_CONFLICT_COUNT, MAX_DOMAIN_CONFLICT_FRACTION * len(unique_digests))
    if not allows_isolated_conflicts or len(conflicts) > domain_limit or (class_conflict_counts > class_limits).any():
        raise InputError(f"{message}. Remove the copies, so that each image has one label:{''.join(lines)}")
    progress.log_message(f"Warning: {message}. Each copy is kept with its label:{''.join(lines)}")

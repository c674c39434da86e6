"""Selection of the report's images. The results are JSON, so that the page can be rendered without the data."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from middlegan_tf.data.domain import Domain, LabelledDomain, compute_class_ranks
from middlegan_tf.evaluation import charts
from middlegan_tf.evaluation.embedding import compute_embedding, find_nearest
from middlegan_tf.evaluation.thumbnails import encode_large_images, encode_thumbnails, select_images

MAX_GALLERY_CLASS_COUNT, MAX_MISTAKE_COUNT, MAX_CURVE_COUNT = 100, 60, 12
# Per class. Above LARGE_CLASS_COUNT classes, the galleries use the reduced counts.
EXAMPLE_COUNT, DOUBTFUL_COUNT, REDUCED_EXAMPLE_COUNT, REDUCED_DOUBTFUL_COUNT = 6, 3, 4, 2
LARGE_CLASS_COUNT, NEIGHBOUR_COUNT = 40, 2
# Features are extracted for FEATURE_SAMPLE_SIZE images per domain, or MIN_REFERENCE_COUNT source images per class.
FEATURE_SAMPLE_SIZE, MIN_REFERENCE_COUNT = 200, 8
# Totals before Base64, which adds a third.
THUMBNAIL_BYTE_BUDGET, SUGGESTION_BYTE_BUDGET, MISTAKE_BYTE_BUDGET = 4_500_000, 1_200_000, 600_000


def collect_images(
    summary: Mapping[str, Any],
    source: LabelledDomain,
    target: Domain,
    probabilities: np.ndarray,
    fakes: LabelledDomain | None,
    extract_features: Callable[[Domain], np.ndarray],
    image_size: int,
    sweep: Domain | None = None,
) -> dict[str, Any]:
    """The images and the embedding for `page.render_page`. `probabilities` are the served model's for `target`.

    Returns:
        thumbnails: Distinct data URIs.
        domains: By domain and then by image index as text, the image's "name", and "thumbnail", an index.
            The domain "sweep" holds all of `sweep`, the result of `MiddleGAN.sweep`.
        galleries: Per class, its "label", the image indices of its "examples" by domain, and its "doubtful" cases.
        reference_count: The number of source images that were searched for nearest neighbours.
        embedding: Points, each with "domain", "label", "x" and "y".
        curves: The data URI of each loss chart, by name.
    """
    predicted = target.with_labels(probabilities.argmax(1), source.class_names)
    domains = {"source": source, **({"fakes": fakes} if fakes else {}), "target": predicted}
    labels = _select_gallery_labels(summary, source.class_names)
    is_reduced = len(labels) > LARGE_CLASS_COUNT
    unknown_indices = _get_indices(summary["unknown"]["images"])
    candidates = {name: np.arange(len(domain)) for name, domain in domains.items()}
    candidates["target"] = np.setdiff1d(candidates["target"], unknown_indices)

    example_count = REDUCED_EXAMPLE_COUNT if is_reduced else EXAMPLE_COUNT
    examples = {
        name: _select_per_class(domain, candidates[name], domain.digests, labels, example_count)
        for name, domain in domains.items()
    }
    doubtful_count = REDUCED_DOUBTFUL_COUNT if is_reduced else DOUBTFUL_COUNT
    doubtful = _select_per_class(predicted, candidates["target"], probabilities.max(1), labels, doubtful_count)
    reference_count = max(MIN_REFERENCE_COUNT, FEATURE_SAMPLE_SIZE // len(labels))
    references = _select_per_class(source, candidates["source"], source.digests, labels, reference_count)
    reference_features = extract_features(source.subset(references))
    neighbours = np.zeros((0, NEIGHBOUR_COUNT), int)
    if len(doubtful):
        doubtful_features = extract_features(target.subset(doubtful))
        neighbours = references[find_nearest(doubtful_features, reference_features, NEIGHBOUR_COUNT)]
    cases = [
        _describe_doubtful_case(index, probabilities[index], row, source)
        for index, row in zip(doubtful.tolist(), neighbours, strict=True)
    ]

    shown = {name: indices.tolist() for name, indices in examples.items()}
    shown["source"] += neighbours.ravel().tolist()
    shown["target"] += [*doubtful.tolist(), *unknown_indices, *_get_indices(summary["least_certain"])]
    sweeps = {"sweep": sweep} if sweep else {}
    shown |= {name: list(range(len(domain))) for name, domain in sweeps.items()}
    return {
        **_encode_images({**domains, **sweeps}, shown, _get_indices(summary["suggestions"]), image_size),
        "galleries": [
            {
                "label": label,
                "examples": {
                    name: indices[domains[name].labels[indices] == label].tolist() for name, indices in examples.items()
                },
                "doubtful": [case for case in cases if predicted.labels[case["index"]] == label],
            }
            for label in labels
        ],
        "reference_count": len(references),
        "embedding": _embed_domains(domains, references, reference_features, extract_features),
        "curves": {
            name: charts.plot_losses(curve)
            for name, curve in list(summary["curves"].items())[-MAX_CURVE_COUNT:]
            if curve
        },
    }


def collect_mistakes(domain: Domain, metrics: Mapping[str, Any], image_size: int) -> list[dict[str, Any]]:
    """The first `MAX_MISTAKE_COUNT` of `metrics["misclassified"]`, each with a data URI as "thumbnail"."""
    mistakes = metrics["misclassified"][:MAX_MISTAKE_COUNT]
    index_by_name = {name: index for index, name in enumerate(domain.names)}
    selected = select_images(domain, [index_by_name[mistake["image"]] for mistake in mistakes])
    uris = encode_thumbnails(selected, image_size, MISTAKE_BYTE_BUDGET // MAX_MISTAKE_COUNT)
    return [{**mistake, "thumbnail": uri} for mistake, uri in zip(mistakes, uris, strict=True)]


def _get_indices(items: Iterable[Mapping[str, Any]]) -> list[int]:
    return [int(item["index"]) for item in items]


def _select_gallery_labels(summary: Mapping[str, Any], class_names: Sequence[str]) -> list[int]:
    """At most `MAX_GALLERY_CLASS_COUNT` class indices, ascending. Flagged classes take precedence."""
    flagged = {flag[key] for flag in summary["class_flags"] for key in ("name", "confused_with")}
    ranking = sorted(range(len(class_names)), key=lambda label: class_names[label] not in flagged)
    return sorted(ranking[:MAX_GALLERY_CLASS_COUNT])


def _select_per_class(
    domain: LabelledDomain, candidates: np.ndarray, keys: np.ndarray, labels: Sequence[int], count: int
) -> np.ndarray:
    """Of the image indices `candidates`, the `count` with the lowest `keys` in each of `labels`, by ascending key."""
    candidates = candidates[np.isin(domain.labels[candidates], labels)]
    selected = candidates[compute_class_ranks(keys[candidates], domain.labels[candidates]) < count]
    return selected[np.argsort(keys[selected], kind="stable")]


def _describe_doubtful_case(
    index: int, probabilities: np.ndarray, neighbours: np.ndarray, source: LabelledDomain
) -> dict[str, Any]:
    return {
        "index": index,
        "top_classes": [
            {"label": int(label), "confidence": float(probabilities[label])}
            for label in np.argsort(-probabilities, kind="stable")[:2]
        ],
        "neighbours": [{"index": int(neighbour), "label": int(source.labels[neighbour])} for neighbour in neighbours],
    }


def _encode_images(
    domains: Mapping[str, Domain], shown: Mapping[str, Sequence[int]], suggested: Sequence[int], image_size: int
) -> dict[str, Any]:
    """The "thumbnails" and "domains" of `collect_images`. The target images `suggested` are stored only as large."""
    index_by_uri: dict[str, int] = {}
    entries: dict[str, dict[str, Any]] = {name: {} for name in domains}

    def add_images(name: str, indices: Sequence[int], encode: Callable[..., list[str]], max_byte_count: int) -> None:
        selected = select_images(domains[name], indices)
        uris = encode(selected, image_size, max_byte_count)
        for index, image_name, uri in zip(indices, selected.names, uris, strict=True):
            thumbnail_index = index_by_uri.setdefault(uri, len(index_by_uri))
            entries[name][str(index)] = {"name": image_name, "thumbnail": thumbnail_index}

    add_images("target", suggested, encode_large_images, SUGGESTION_BYTE_BUDGET // max(1, len(suggested)))
    remaining = {name: sorted({*indices} - {*map(int, entries[name])}) for name, indices in shown.items()}
    for name, indices in remaining.items():
        add_images(name, indices, encode_thumbnails, THUMBNAIL_BYTE_BUDGET // sum(map(len, remaining.values())))
    return {"thumbnails": list(index_by_uri), "domains": entries}


def _embed_domains(
    domains: Mapping[str, LabelledDomain],
    references: np.ndarray,
    reference_features: np.ndarray,
    extract_features: Callable[[Domain], np.ndarray],
) -> list[dict[str, Any]]:
    """The points of a sample of each domain. The source's is taken from `references`, whose features are known."""
    samples = {name: domain.sample(FEATURE_SAMPLE_SIZE) for name, domain in domains.items() if name != "source"}
    features = [reference_features[:FEATURE_SAMPLE_SIZE], *map(extract_features, samples.values())]
    samples = {"source": domains["source"].subset(references[:FEATURE_SAMPLE_SIZE]), **samples}
    keys = [(name, label) for name, sample in samples.items() for label in sample.labels.tolist()]
    return [
        {"domain": name, "label": label, "x": round(x, 4), "y": round(y, 4)}
        for (name, label), (x, y) in zip(keys, compute_embedding(np.concatenate(features)).tolist(), strict=True)
    ]

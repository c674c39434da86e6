"""Unsupervised domain adaptation with MiddleGAN: from two sets of images to a served InceptionV3.

The public names are imported on first use, so that `middlegan --help` does not import TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from middlegan_tf import serialization

if TYPE_CHECKING:
    from middlegan_tf.classifier.mixture import mixed_batches as mixed_batches
    from middlegan_tf.data.domain import Domain as Domain
    from middlegan_tf.data.domain import LabelledDomain as LabelledDomain
    from middlegan_tf.data.image_grid import grid as grid
    from middlegan_tf.data.pipeline import by_class as by_class
    from middlegan_tf.data.readers import read_labelled as read_labelled
    from middlegan_tf.data.readers import read_unlabelled as read_unlabelled
    from middlegan_tf.errors import InputError as InputError
    from middlegan_tf.gan.callbacks import FakeGrids as FakeGrids
    from middlegan_tf.gan.model import MiddleGAN as MiddleGAN
    from middlegan_tf.labelling.consistency import SmallImageLabeller as SmallImageLabeller
    from middlegan_tf.labelling.features import FeatureLabeller as FeatureLabeller
    from middlegan_tf.labelling.features import MarkLabeller as MarkLabeller
    from middlegan_tf.labelling.fixbi import DANN as DANN
    from middlegan_tf.labelling.fixbi import FixBi as FixBi
    from middlegan_tf.labelling.fixbi import FixBiLabeller as FixBiLabeller
    from middlegan_tf.models.backbone import BackboneSpec as BackboneSpec
    from middlegan_tf.models.inception_v3 import inception_v3 as inception_v3
    from middlegan_tf.models.pretrained import Pretrained as Pretrained
    from middlegan_tf.models.registry import register_backbone as register_backbone
    from middlegan_tf.pipeline.adapt import adapt as adapt
    from middlegan_tf.pipeline.predictions import IncompletePredictionsError as IncompletePredictionsError
    from middlegan_tf.pipeline.predictions import Predictions as Predictions
    from middlegan_tf.pipeline.run import Run as Run
    from middlegan_tf.pipeline.tuning import AdaptationHyperModel as AdaptationHyperModel
    from middlegan_tf.pipeline.tuning import tune as tune
    from middlegan_tf.serving.export import export as export
    from middlegan_tf.settings import FixBiSettings as FixBiSettings
    from middlegan_tf.settings import LabellerSettings as LabellerSettings
    from middlegan_tf.utils.runtime import tune_process as tune_process

_MODULES_BY_NAME = {
    "AdaptationHyperModel": "pipeline.tuning",
    "BackboneSpec": "models.backbone",
    "DANN": "labelling.fixbi",
    "Domain": "data.domain",
    "FakeGrids": "gan.callbacks",
    "FeatureLabeller": "labelling.features",
    "FixBi": "labelling.fixbi",
    "FixBiLabeller": "labelling.fixbi",
    "FixBiSettings": "settings",
    "IncompletePredictionsError": "pipeline.predictions",
    "InputError": "errors",
    "LabelledDomain": "data.domain",
    "LabellerSettings": "settings",
    "MarkLabeller": "labelling.features",
    "MiddleGAN": "gan.model",
    "Predictions": "pipeline.predictions",
    "Pretrained": "models.pretrained",
    "Run": "pipeline.run",
    "SmallImageLabeller": "labelling.consistency",
    "adapt": "pipeline.adapt",
    "by_class": "data.pipeline",
    "export": "serving.export",
    "grid": "data.image_grid",
    "inception_v3": "models.inception_v3",
    "mixed_batches": "classifier.mixture",
    "read_labelled": "data.readers",
    "read_unlabelled": "data.readers",
    "register_backbone": "models.registry",
    "tune": "pipeline.tuning",
    "tune_process": "utils.runtime",
}
__all__ = list(_MODULES_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)


serialization.register_stored_classes()

"""The default labellers for photographs: self-training on the features of frozen pretrained backbones."""

import dataclasses

import keras
import numpy as np
from scipy import special

from middlegan_tf.data.domain import Domain, LabelledDomain
from middlegan_tf.labelling.base import BuiltInLabeller
from middlegan_tf.labelling.framing import select_target_view
from middlegan_tf.labelling.self_training import SelfTrainingResult, self_train
from middlegan_tf.labelling.zero_shot import compute_zero_shot_kernel, create_prompts
from middlegan_tf.models.feature_cache import View
from middlegan_tf.models.ridge import fit_ridge_probe
from middlegan_tf.profiling.feature_extractors import BackboneFeatureExtractor
from middlegan_tf.profiling.profile import DataProfile
from middlegan_tf.training.trainer import Trainer

# The nearest-neighbour search is exact, so it gets a sample. The fitted probe labels the rest.
MAX_TARGET_IMAGE_COUNT = 10_000


@dataclasses.dataclass(frozen=True, eq=False)
class FeaturePredictor:
    """A linear classifier of `extractor`'s features of `view`, self-trained on `fitted_target`, sorted by digest."""

    extractor: BackboneFeatureExtractor
    view: View
    result: SelfTrainingResult
    fitted_target: Domain

    def __call__(self, domain: Domain) -> np.ndarray:
        return self.convert_logits(self.compute_logits(domain), domain)

    def convert_logits(self, logits: np.ndarray, domain: Domain) -> np.ndarray:
        """Class probabilities. Those of images in `fitted_target` are propagated over their neighbours."""
        probabilities = special.softmax(logits, 1).astype(np.float32)
        digests = self.fitted_target.digests
        fitted_mask = np.isin(domain.digests, digests)
        probabilities[fitted_mask] = self.result.probabilities[np.searchsorted(digests, domain.digests[fitted_mask])]
        return probabilities

    def compute_logits(self, domain: Domain) -> np.ndarray:
        probe = self.result.probe
        return domain.map_chunks(lambda chunk: self.extract_head_features(chunk) @ probe.kernel + probe.bias)

    def extract_head_features(self, domain: Domain) -> np.ndarray:
        """The input of the layer "logits" of `build_classifier`'s model, from the cache."""
        return self.extractor.extract_features(domain, self.view)

    def build_classifier(self) -> keras.Model:
        """A float32 model from RGB images in [-1, 1], at the size that the target is decoded at, to probabilities."""
        image_size, probe = self.extractor.select_image_size(self.fitted_target), self.result.probe
        images = viewed = keras.Input((image_size, image_size, 3), dtype="float32")
        if margin := self.view.compute_margin(image_size):
            cropped = keras.layers.Cropping2D(margin, dtype="float32")(images)
            viewed = keras.layers.Resizing(image_size, image_size, dtype="float32")(cropped)
        head = keras.layers.Dense(len(probe.bias), dtype="float32", name="logits")
        logits = head(self.extractor.apply_networks(viewed))
        head.set_weights([probe.kernel, probe.bias])
        return keras.Model(images, keras.layers.Softmax(dtype="float32", name="probabilities")(logits), name="labeller")


class FeatureLabeller(BuiltInLabeller):
    """Fits a linear probe to the source's features and class names, then refits it to its target pseudo-labels."""

    name = "features"

    def _fit(self, source: LabelledDomain, target: Domain, profile: DataProfile, trainer: Trainer) -> FeaturePredictor:
        extractor, sample = profile.feature_extractor, target.sample(MAX_TARGET_IMAGE_COUNT)
        assert isinstance(extractor, BackboneFeatureExtractor)
        prompts = create_prompts(source.class_names, self.settings.class_descriptions or ())
        zero_shot_kernel = compute_zero_shot_kernel(extractor, prompts) if prompts else None
        source_features, labels = extractor.extract_training_set(source)
        class_count, view = len(source.class_names), View()
        # A crop could remove a mark.
        if profile.image_kind != "marks":
            view = select_target_view(extractor, fit_ridge_probe(source_features, labels, class_count), sample)
        target_features = extractor.extract_features(sample, view)
        result = self_train(
            source_features, labels, target_features, class_count, zero_shot_kernel, source.class_counts
        )
        return FeaturePredictor(extractor, view, result, sample)


class MarkLabeller(FeatureLabeller):
    """`FeatureLabeller` on max-pooled early layers, for classes that differ by a small mark."""

    name = "marks"

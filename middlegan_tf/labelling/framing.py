"""Detecting, without labels, a target whose objects fill less of the frame than the source's."""

from scipy import stats

from middlegan_tf.data.domain import Domain
from middlegan_tf.models.feature_cache import View
from middlegan_tf.models.ridge import LinearProbe
from middlegan_tf.profiling.feature_extractors import BackboneFeatureExtractor

# About half of the image's area.
CENTRE_CROP = View(crop_fraction=0.7)
# A sequential test: at each sample size, it ends without a crop unless the p-value is below this limit.
MAX_P_VALUE_BY_SAMPLE_SIZE = {24: 0.25, 48: 0.15, 96: 0.05}


def select_target_view(extractor: BackboneFeatureExtractor, source_probe: LinearProbe, target: Domain) -> View:
    """The centre crop if it raises `source_probe`'s confidence significantly in a paired test, else the whole image."""
    for sample_size, max_p_value in MAX_P_VALUE_BY_SAMPLE_SIZE.items():
        sample = target.sample(sample_size)
        cropped, whole = (
            source_probe(extractor.extract_features(sample, view)).max(1) for view in (CENTRE_CROP, View())
        )
        # The test is undefined for one image, or for copies of one.
        if (
            len(set(cropped - whole)) < 2
            or stats.ttest_rel(cropped, whole, alternative="greater").pvalue >= max_p_value
        ):
            return View()
    return CENTRE_CROP

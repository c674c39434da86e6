"""The labellers that `labeller.name` can select."""

from middlegan_tf.labelling.base import BuiltInLabeller
from middlegan_tf.labelling.consistency import SmallImageLabeller
from middlegan_tf.labelling.features import FeatureLabeller, MarkLabeller
from middlegan_tf.labelling.fixbi import FixBiLabeller
from middlegan_tf.profiling.image_kind import LABELLER_NAMES
from middlegan_tf.profiling.profile import DataProfile
from middlegan_tf.settings import Settings

LABELLER_CLASSES: dict[str, type[BuiltInLabeller]] = {
    labeller_class.name: labeller_class
    for labeller_class in (SmallImageLabeller, FeatureLabeller, MarkLabeller, FixBiLabeller)
}


def create_labeller(settings: Settings, profile: DataProfile) -> BuiltInLabeller:
    """The labeller that `settings` names, or for "auto" the default one of the profile's image kind."""
    name = LABELLER_NAMES[profile.image_kind] if settings.labeller.name == "auto" else settings.labeller.name
    labeller_class = LABELLER_CLASSES[name]
    return labeller_class(getattr(settings, labeller_class.settings_section), profile)

"""FixBi (Na et al., CVPR 2021), the paper's labeller."""

from middlegan_tf.labelling.fixbi.labeller import FixBiLabeller
from middlegan_tf.labelling.fixbi.models import DANN, FixBi

__all__ = ["DANN", "FixBi", "FixBiLabeller"]

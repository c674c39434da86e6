from unittest import mock

import numpy as np

import middlegan_tf as mg
import samples
from middlegan_tf.classifier import inference
from middlegan_tf.models.backbone import Backbone


def test_the_features_of_the_first_images_are_computed_once(monkeypatch):
    monkeypatch.setattr(inference, "MAX_ROW_COUNT", 4)
    monkeypatch.setattr(inference, "map_batches", map_batches := mock.Mock(wraps=inference.map_batches))
    predictor = inference.ClassifierPredictor(Backbone(samples.TOY_BACKBONE, 1).build_classifier(3, 16))
    domain, indices = mg.read_unlabelled(samples.load_target()[0][:6]), [5, 1, 5, 3]
    expected = predictor.extract_features(domain)[indices]
    np.testing.assert_array_equal(predictor.extract_features(domain.subset(indices)), expected)
    assert [call.args[1].rows.tolist() for call in map_batches.call_args_list] == [[0, 1, 2, 3, 4, 5], [5]]

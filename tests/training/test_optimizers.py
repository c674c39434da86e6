import keras
import numpy as np
import pytest
import tensorflow as tf

from middlegan_tf.training.optimizers import FusedAdam


@pytest.mark.parametrize("options", [{}, {"clipvalue": 0.1}, {"weight_decay": 0.5}, {"use_ema": True}])
@pytest.mark.parametrize("constraint", [None, keras.constraints.NonNeg()])
def test_fused_adam_matches_adam(options, constraint):
    def optimize(optimizer):
        variable, unused_variable = keras.Variable([1.0, -2.0, 3.0]), keras.Variable(1.0)
        variable.constraint = constraint
        with pytest.warns(UserWarning, match="Gradients do not exist"):
            for _ in range(20):
                optimizer.apply([None, tf.sin(3 * variable)], [unused_variable, variable])
        optimizer.finalize_variable_values([unused_variable, variable])
        return variable.numpy()

    fused = FusedAdam.from_config(FusedAdam(0.1, 0.5, 0.9, **options).get_config())
    expected = optimize(keras.optimizers.Adam(0.1, 0.5, 0.9, **options))
    np.testing.assert_allclose(optimize(fused), expected, atol=1e-4)

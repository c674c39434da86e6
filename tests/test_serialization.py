import keras

import middlegan_tf as mg
import samples
from middlegan_tf.serialization import MODULES_BY_STORED_CLASS


def test_a_saved_gan_loads_after_a_plain_import(tmp_path):
    gan = mg.MiddleGAN(2, (8, 8, 1), width=2)
    gan.compile()
    gan.save(tmp_path / "gan.keras")
    script = "import sys, middlegan_tf, keras; print(type(keras.saving.load_model(sys.argv[1]).optimizer).__name__)"
    assert samples.run_python(script, tmp_path / "gan.keras").strip() == "FusedAdam"


def test_every_serializable_class_is_listed_with_its_module():
    for name in mg.__all__:
        getattr(mg, name)
    modules = {
        name.removeprefix("middlegan>"): value.__module__.removeprefix("middlegan_tf.")
        for name, value in keras.saving.get_custom_objects().items()
        if name.startswith("middlegan>")
    }
    assert modules == MODULES_BY_STORED_CLASS

"""What must be the same for a command to resume in a run directory."""

import contextlib
import dis
import functools
import hashlib
import inspect
import types
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from middlegan_tf.classifier.config import create_backbone
from middlegan_tf.data.domain import Domain
from middlegan_tf.data.inputs import Inputs
from middlegan_tf.settings import Settings


def compute_run_identity(command: str, settings: Settings, inputs: Inputs) -> dict[str, Any]:
    backbone = create_backbone(settings.classifier, settings.seed)
    weights = None if settings.architecture == "labeller" else backbone.compute_weights_digest()
    return {"command": command, "settings": settings.model_dump(), **inputs.identity(), "first_weights": weights}


def compute_pseudo_label_digest(probabilities: np.ndarray, target: Domain) -> str:
    """A digest that does not depend on the order of `target`."""
    return hashlib.sha256(probabilities[np.argsort(target.digests, kind="stable")].tobytes()).hexdigest()[:16]


def describe_labeller(labeller: Any) -> str:
    """A user's function or object, by its name, source code and parameters. Its output may differ between calls."""
    definition, parameters = labeller, list[Any]()
    if isinstance(labeller, functools.partial):
        definition, parameters = labeller.func, [*labeller.args, *labeller.keywords.values()]
    if inspect.isfunction(definition):
        parameters += _list_function_parameters(definition)
    else:
        instance = getattr(definition, "__self__", definition)
        # As in scikit-learn, an attribute that is named after a constructor argument is a parameter.
        parameters += [getattr(instance, name, None) for name in inspect.signature(type(instance).__init__).parameters]
        definition = definition if inspect.isroutine(definition) else type(definition)
    source_code = ""
    # An interactive interpreter keeps no source code.
    with contextlib.suppress(OSError, TypeError):
        source_code = inspect.getsource(definition)
    # Other values, such as lists, models and random generators, may hold state that a call changes.
    values = [value for value in parameters if isinstance(value, str | int | float | Path | np.ndarray | np.generic)]
    return f"{definition.__qualname__} {joblib.hash((source_code, values))[:16]}"


def _list_function_parameters(function: types.FunctionType) -> list[Any]:
    """Its defaults, and the values of the outer variables that it reads but never assigns."""
    assigned = {step.argval for step in dis.get_instructions(function) if step.opname.startswith("STORE_")}
    variables = inspect.getclosurevars(function)
    outer = sorted({**variables.globals, **variables.nonlocals}.items())
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [*defaults, *(value for name, value in outer if name not in assigned)]

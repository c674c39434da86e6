"""Downloading pretrained weights at a pinned revision."""

import os
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from middlegan_tf.errors import InputError


@dataclass(frozen=True)
class Pretrained:
    """A model on Hugging Face."""

    repository: str
    revision: str
    files: tuple[str, ...] = ("config.json", "model.safetensors")

    def get_directory(self) -> Path:
        """Return the directory of `files`: under `$MIDDLEGAN_WEIGHTS` if that is set, else downloaded and cached."""
        if root := os.environ.get("MIDDLEGAN_WEIGHTS"):
            directory = Path(root, self.repository)
            if missing := [str(directory / name) for name in self.files if not (directory / name).is_file()]:
                raise InputError(f"MIDDLEGAN_WEIGHTS is set, but these files are missing: {', '.join(missing)}.")
            return directory
        try:
            paths = [
                huggingface_hub.hf_hub_download(self.repository, name, revision=self.revision) for name in self.files
            ]
        except Exception as error:  # its HTTP clients, proxy parsers and Xet backend have no common exception class
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"Could not download {self.repository} from Hugging Face ({type(error).__name__}: {cause}). Check the "
                "network and any proxy, or set MIDDLEGAN_WEIGHTS to a directory of the weights (docs/weights.md)."
            ) from error
        return Path(paths[0]).parent

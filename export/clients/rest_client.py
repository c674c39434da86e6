"""Label JPEG and PNG files through TF Serving's REST API."""

import argparse
import base64
import json
import urllib.error
import urllib.request
from pathlib import Path


def classify(images: list[bytes], server: str = "127.0.0.1:8501", model: str = "middlegan") -> list[tuple[str, float]]:
    """Return a label and a confidence for each encoded image."""
    body = json.dumps({"instances": [{"b64": base64.b64encode(image).decode()} for image in images]}).encode()
    request = urllib.request.Request(
        f"http://{server}/v1/models/{model}:predict", body, {"Content-Type": "application/json"}
    )
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            return [(row["label"], max(row["probabilities"])) for row in json.load(response)["predictions"]]
    except urllib.error.HTTPError as error:
        raise RuntimeError(error.read().decode()) from error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, nargs="+")
    parser.add_argument("--server", default="127.0.0.1:8501")
    arguments = parser.parse_args()
    print(json.dumps(classify([path.read_bytes() for path in arguments.images], arguments.server)))

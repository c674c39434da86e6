"""Label JPEG and PNG files through TF Serving's gRPC API."""

import argparse
import json
from pathlib import Path

import grpc
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc


def classify(images: list[bytes], server: str = "127.0.0.1:8500", model: str = "middlegan") -> list[tuple[str, float]]:
    """Return a label and a confidence for each encoded image."""
    request = predict_pb2.PredictRequest(model_spec={"name": model, "signature_name": "serving_default"})
    request.inputs["image_bytes"].CopyFrom(tf.make_tensor_proto(images, tf.string))
    with grpc.insecure_channel(server) as channel:
        outputs = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, timeout=60).outputs
    labels, probabilities = (tf.make_ndarray(outputs[name]) for name in ("label", "probabilities"))
    return [(label.decode(), float(row.max())) for label, row in zip(labels, probabilities, strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, nargs="+")
    parser.add_argument("--server", default="127.0.0.1:8500")
    arguments = parser.parse_args()
    print(json.dumps(classify([path.read_bytes() for path in arguments.images], arguments.server)))

"""Runs `serving_default` as TF Serving does, through the C++ loader and a session: VERSION FILE..."""

import ctypes
import importlib.util
import json
import sys
from ctypes import POINTER, Structure, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

# TensorBoard's copy of the protos, since importing TensorFlow's Python side would import Keras.
from tensorboard.compat.proto import meta_graph_pb2, types_pb2

library = ctypes.CDLL(str(next(Path(importlib.util.find_spec("tensorflow").origin).parent.glob("libtensorflow_cc*"))))


class Buffer(Structure):
    _fields_ = (("data", c_void_p), ("length", c_size_t), ("free", c_void_p))


class Output(Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


def call_c_api(name, *arguments, returns=c_void_p):
    function = getattr(library, name)
    function.restype = returns
    result = function(*arguments)
    return c_void_p(result) if returns is c_void_p else result


def check_status():
    assert call_c_api("TF_GetCode", status, returns=c_int) == 0, call_c_api("TF_Message", status, returns=c_char_p)


def get_output(info):
    name, index = info.name.split(":")
    return Output(call_c_api("TF_GraphOperationByName", graph, name.encode()), int(index))


STRING_SIZE = 24  # sizeof(TF_TString)
status, graph, meta = (
    call_c_api("TF_NewStatus"),
    call_c_api("TF_NewGraph"),
    call_c_api("TF_NewBuffer", returns=POINTER(Buffer)),
)
tags, options = (c_char_p * 1)(b"serve"), call_c_api("TF_NewSessionOptions")
session = call_c_api("TF_LoadSessionFromSavedModel", options, None, sys.argv[1].encode(), tags, 1, graph, meta, status)
check_status()
meta_graph = meta_graph_pb2.MetaGraphDef.FromString(ctypes.string_at(meta.contents.data, meta.contents.length))
signature = meta_graph.signature_def["serving_default"]

files = [Path(path).read_bytes() for path in sys.argv[2:]]
file_count = len(files)
batch = call_c_api(
    "TF_AllocateTensor", types_pb2.DT_STRING, (c_int64 * 1)(file_count), 1, c_size_t(file_count * STRING_SIZE)
)
for index, data in enumerate(files):
    element = c_void_p(call_c_api("TF_TensorData", batch).value + index * STRING_SIZE)
    call_c_api("TF_StringInit", element)
    call_c_api("TF_StringCopy", element, data, c_size_t(len(data)))

fetches = (Output * 2)(get_output(signature.outputs["label"]), get_output(signature.outputs["probabilities"]))
results, feed = (c_void_p * 2)(), get_output(signature.inputs["image_bytes"])
call_c_api("TF_SessionRun", session, None, byref(feed), byref(batch), 1, fetches, results, 2, None, 0, None, status)
check_status()

labels, probabilities = (call_c_api("TF_TensorData", c_void_p(result)).value for result in results)
strings = [c_void_p(labels + index * STRING_SIZE) for index in range(file_count)]
class_count = signature.outputs["probabilities"].tensor_shape.dim[1].size
response = {
    "label": [
        ctypes.string_at(
            call_c_api("TF_StringGetDataPointer", string), call_c_api("TF_StringGetSize", string, returns=c_size_t)
        ).decode()
        for string in strings
    ],
    "probabilities": [list(row) for row in (ctypes.c_float * class_count * file_count).from_address(probabilities)],
    "imported": sorted({"keras", "middlegan_tf"} & set(sys.modules)),
}
print(json.dumps(response))

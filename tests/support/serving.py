"""Running an exported ONNX graph on a frame of raw rows, as a server would."""

import numpy as np
import onnx
import onnxruntime
import pandas as pd


def in_onnx(path, table):
    """Checks the ONNX file at `path`, runs it on the frame's columns, and returns its outputs by name."""
    onnx.checker.check_model(path, full_check=True)
    session, feed = onnxruntime.InferenceSession(path), {}
    for each in session.get_inputs():
        column = table[each.name]
        if each.type == "tensor(string)":
            feed[each.name] = column.astype(object).fillna("").map(str).to_numpy(object)[:, None]
        else:
            if column.dtype.kind == "M":
                column = pd.Series((column.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
            feed[each.name] = column.to_numpy("f8" if each.type == "tensor(double)" else "f4")[:, None]
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, feed), strict=True))

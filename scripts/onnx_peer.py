"""Time a network under ONNX Runtime, as a peer of bench_object_speed.py. It requires only that and NumPy.

    onnx_peer.py MODEL THREADS WIDTH HEIGHT     prints the median seconds of a run

The time excludes resizing the image and NMS.
"""

import statistics
import sys
import timeit

import numpy as np
import onnxruntime

RUN_COUNT = 15


def measure_seconds(model: str, threads: int, width: int, height: int) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options)
    inputs = {
        session.get_inputs()[0].name: np.random.default_rng(0).random((1, 3, height, width), np.float32)
    }
    return statistics.median(timeit.repeat(lambda: session.run(None, inputs), number=1, repeat=RUN_COUNT))


if __name__ == "__main__":
    print(measure_seconds(sys.argv[1], *map(int, sys.argv[2:])))

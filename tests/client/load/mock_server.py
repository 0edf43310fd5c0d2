"""A KServe server that is broken in a chosen way."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from nnhal.protos.kserve import inference_pb2 as pb
from nnhal.protos.kserve import inference_pb2_grpc as rpc

TENSOR = {"name": "x", "datatype": "FP32", "shape": [1]}
REPLIES = {
    "raw": {"outputs": [TENSOR], "raw_output_contents": [bytes(4)]},
    "typed": {"outputs": [TENSOR | {"contents": {"fp32_contents": [0]}}]},
    None: {"outputs": [TENSOR]},
}


@contextlib.contextmanager
def mock_server(hanging=0, data="raw"):
    """Its first `hanging` requests are never answered. `data` is how the replies carry their output."""
    numbers, closing = itertools.count(), threading.Event()

    class Servicer(rpc.GRPCInferenceServiceServicer):
        def ModelMetadata(self, request, context):
            return pb.ModelMetadataResponse(inputs=[TENSOR], outputs=[TENSOR])

        def ModelStatistics(self, request, context):
            return pb.ModelStatisticsResponse()

        def ModelInfer(self, request, context):
            if next(numbers) < hanging:
                closing.wait()
            return pb.ModelInferResponse(id=request.id, **REPLIES[data])

        def ModelStreamInfer(self, requests, context):
            for request in requests:
                yield pb.ModelStreamInferResponse(infer_response=self.ModelInfer(request, context))

    server = grpc.server(ThreadPoolExecutor(hanging + 4))
    rpc.add_GRPCInferenceServiceServicer_to_server(Servicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        closing.set()
        server.stop(None).wait()

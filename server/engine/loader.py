"""A loader: it compiles and loads models, and forks the workers that run them.

It runs nothing itself, so a worker that is killed costs a fork and no compile. It must stay on one thread,
since others would not survive the fork. The fork server is a loader that is never given a model.
"""

import contextlib
import gc
import mmap
import os
import pickle
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import assert_never

from nnhal.hal import HalError, Model
from nnhal.hal.tensor import Array
from nnhal.hal.wire.model_file import check_graph_size, decode_model
from nnhal.server.engine.messages import (
    LENGTH,
    Drop,
    Forked,
    ForkLoader,
    ForkWorker,
    ListExtensions,
    ListRefusals,
    Load,
    Reap,
    Request,
    cannot_start,
)
from nnhal.server.engine.slots import Slots
from nnhal.server.engine.worker import Runnable, Worker, as_hal_error
from nnhal.server.kernels import compiler
from nnhal.server.kernels.compiler.engines import EngineName
from nnhal.server.kernels.contract import CompileOptions, ModelInfo, Program, Run
from nnhal.server.kernels.shape_cache import ShapeCache
from nnhal.server.process import host, tuning

_SHAPES_SHARE = 8  # a worker's compiled shapes take at most this fraction of its caller's memory
# A smaller model's instance is mostly working memory, which a worker would copy anyway. So the loader
# only tries one, and each worker makes its own.
_WORTH_SHARING_BYTES = 128 * 1024


class Loader:
    def __init__(self, channel: socket.socket, memory_limit: int) -> None:
        self._channel = channel
        self._models: dict[int, Runnable | HalError] = {}
        self._shapes = ShapeCache(memory_limit // _SHAPES_SHARE)  # each worker fills its own copy

    def serve(self) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                message, descriptors, _, _ = socket.recv_fds(self._channel, 2**16, 4)
                if not message:
                    return
                request = pickle.loads(message)
                try:
                    reply = self._answer(request, descriptors)
                except Exception as error:
                    reply = as_hal_error(error, "preparing the model")
                for descriptor in descriptors:
                    os.close(descriptor)
                if isinstance(request, Load | ListRefusals):
                    _tidy_up()
                pickled = pickle.dumps(reply)
                self._channel.sendall(LENGTH.pack(len(pickled)) + pickled)

    def _answer(self, request: Request, descriptors: Sequence[int]) -> object:
        match request:
            case Load():
                return self._load(request, descriptors[0])
            case ListRefusals(options):
                return compiler.supported_operations(_read(descriptors[0], options), options)
            case ListExtensions():
                return compiler.supported_extensions()
            case Drop(keys):
                for key in keys:
                    del self._models[key]
                gc.collect()
                tuning.trim_heap()
                return None
            case ForkLoader():
                return self._fork(descriptors[0], lambda: self._become_loader(request, *descriptors[1:]))
            case ForkWorker():
                return self._fork(descriptors[0], lambda: self._become_worker(request, *descriptors[1:]))
            case Reap(pid):
                return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            case _:
                assert_never(request)

    def _load(self, request: Load, descriptor: int, *, in_worker: bool = False) -> ModelInfo:
        options = request.options
        program = compiler.compile_model(_read(descriptor, options), options)
        instance = program.instantiate(request.threads, self._shapes)
        runnable = self._models[request.key] = Runnable(program.info, instance, options.max_tensor_bytes)
        if (
            not in_worker
            and os.fstat(descriptor).st_size < _WORTH_SHARING_BYTES
            and _is_quick_to_instantiate(program)
        ):

            def first_run(inputs: Sequence[Array | None], run: Run) -> Sequence[Array]:
                with run.compiling():
                    runnable.instance = program.instantiate(1, self._shapes)
                return runnable.instance(inputs, run)

            runnable.instance = first_run
        return program.info

    def _fork(self, herald: int, child: Callable[[], None]) -> Forked:
        inherited = host.private_bytes()
        try:
            if pid := os.fork():
                return Forked(pid, inherited)
        except OSError as error:
            raise cannot_start(error) from None
        try:
            with contextlib.suppress(ConnectionError), socket.socket(fileno=herald) as announcement:
                announcement.send(pickle.dumps(Forked(os.getpid(), inherited)))
            self._channel.close()
            gc.freeze()  # a collection would copy every page that it looks at
            child()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def _become_loader(self, request: ForkLoader, channel: int) -> None:
        tuning.limit_growth(request.memory_limit)
        Loader(socket.socket(fileno=channel), request.memory_limit).serve()

    def _become_worker(self, request: ForkWorker, channel: int, slots: int, model: int = -1) -> None:
        tuning.limit_growth(request.memory_limit)
        if request.load:
            self._shapes = ShapeCache(request.memory_limit // _SHAPES_SHARE)
            try:
                self._load(request.load, model, in_worker=True)
            except Exception as error:
                self._models[request.load.key] = as_hal_error(error, "loading the model")
            _tidy_up()
        gc.enable()
        memory = mmap.mmap(slots, 0)
        if sys.platform == "linux":
            memory.madvise(mmap.MADV_DONTDUMP)  # a crash reporter, which no limit stops, would fill it all in
        Worker(Slots(memory, socket.socket(fileno=channel)), self._models).serve()


def _is_quick_to_instantiate(program: Program) -> bool:
    return all(each.engine in (EngineName.LITERT, EngineName.FOLDED) for each in program.partitions)


def _tidy_up() -> None:
    gc.collect(0)  # with the collector off, that is all that the last model made
    tuning.trim_heap()


def _read(descriptor: int, options: CompileOptions) -> Model:
    image = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
    check_graph_size(image, options.max_operations)
    return decode_model(image)

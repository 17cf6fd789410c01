"""What a rerun changes inside the program. `crates/cli/src/rerun` asks for it, and reads what it leaves."""

import contextlib
import copy
import ctypes
import functools
import gc
import hashlib
import itertools
import os
import struct
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from whyoom import _workload

# A loader that is asked for this many batches feeds a loop, and is not being peeked at.
BATCHES_OF_A_LOOP = 4
# The bytes of each stream that are compared.
MOST_PRINTED = 8 << 20

torch: Any = None


def after_torch_import() -> None:
    global torch
    if torch is None:
        torch = sys.modules["torch"]
        name, *arguments = os.environ["WHYOOM_EXPERIMENT"].split()
        _EXPERIMENTS[name](*arguments)


def _leave(name: str, data: bytes) -> None:
    """If the folder is full or gone, the recorder says so, and the program must go on."""
    path = os.path.join(os.environ["WHYOOM_RECORDING"], name)
    with contextlib.suppress(OSError), open(path, "ab", buffering=0) as file:
        file.write(data)


@functools.cache
def _note_applied() -> None:
    _leave("applied", b"")


def _before(owner: Any, name: str, action: Callable[..., None]) -> None:
    """Has `action` called, with the same arguments, before each call of a function."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        action(*arguments, **options)
        return original(*arguments, **options)

    setattr(owner, name, wrapper)


def _note_results(key: str) -> None:
    _digest_losses(key)
    for name, stream in [("stdout", sys.__stdout__), ("stderr", sys.__stderr__)]:
        # Programs put a text stream of their own over this one, to choose an encoding.
        if buffer := getattr(stream, "buffer", None):
            _before(buffer, "write", _copier(os.path.join(os.environ["WHYOOM_RECORDING"], f"printed-{name}")))


def _copier(path: str) -> Callable[..., None]:
    """It looks nothing up: a program may print while names are mocked, or the interpreter is ending."""
    start, write, close, pid, failure = os.open, os.write, os.close, os.getpid, Exception
    mode, room = os.O_WRONLY | os.O_CREAT | os.O_APPEND, MOST_PRINTED

    def copy_bytes(data: bytes = b"", /, *_: Any, **__: Any) -> None:
        nonlocal room
        try:
            if room > 0:
                file = start(f"{path}-{pid()}", mode, 0o600)
                try:
                    room -= write(file, data)
                finally:
                    close(file)
        except failure:
            pass

    return copy_bytes


def _digest_losses(key: str) -> None:
    """The key is never stored, so the digests cannot be turned back into losses by trying values."""
    digest = hashlib.blake2b(key=key.encode(), digest_size=8)

    def note(tensors: Any, *_: Any, **__: Any) -> None:
        if _workload.is_compiling():
            return
        for loss in tensors if isinstance(tensors, (list, tuple)) else [tensors]:
            if isinstance(loss, torch.Tensor) and loss.numel() == 1 and _can_read(loss):
                digest.update(repr(loss.item()).encode())
                _leave(f"losses-{os.getpid()}", digest.digest())

    _before(torch.autograd, "backward", note)


def _can_read(tensor: Any) -> bool:
    return not (tensor.is_meta or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))


def _replay_one_batch() -> None:
    loaders = torch.utils.data.dataloader
    real_iterator = loaders.DataLoader._get_iterator

    def next_data(iterator: Any) -> Any:
        loader = iterator.loader
        iterator._next_index()
        # A stream's sampler never ends.
        if hasattr(loader.dataset, "__len__") and iterator._num_yielded >= len(loader):
            raise StopIteration
        if "_whyoom_batch" not in vars(loader):
            loader._whyoom_batch = next(real_iterator(loader))
        _note_applied()
        # A copy, so that a loop which keeps or changes its batches still does.
        return copy.deepcopy(loader._whyoom_batch)

    replay = type("Replay", (loaders._BaseDataLoaderIter,), {"_next_data": next_data})

    def get_iterator(loader: Any) -> Any:
        iterator = replay(loader)
        iterator.loader = loader
        return iterator

    loaders.DataLoader._get_iterator = get_iterator


def _run_loader_alone(steps: str) -> None:
    loaders = torch.utils.data.dataloader
    real_iterator = loaders.DataLoader._get_iterator
    draining = threading.Lock()

    def get_iterator(loader: Any) -> Any:
        iterator = real_iterator(loader)
        iterator._whyoom_loader = loader
        return iterator

    def on_next(iterator: Any) -> None:
        loader = getattr(iterator, "_whyoom_loader", None)
        if loader is not None:
            loader._whyoom_batches = getattr(loader, "_whyoom_batches", 0) + 1
            if loader._whyoom_batches >= BATCHES_OF_A_LOOP and draining.acquire(blocking=False):
                _drain(loader, iterator, int(steps))

    loaders.DataLoader._get_iterator = get_iterator
    _before(loaders._BaseDataLoaderIter, "__next__", on_next)


def _drain(loader: Any, under_way: Any, steps: int) -> None:
    _note_applied()
    passes = itertools.chain([under_way], itertools.repeat(loader, steps))
    # The batches so far count, or a last few would start new workers, and hide the growth of the old.
    batches = itertools.chain.from_iterable(passes)
    for step, _ in zip(range(BATCHES_OF_A_LOOP, steps + 1), batches, strict=False):
        with open("/proc/self/statm") as statm:
            resident, shared = map(int, statm.read().split()[1:3])
        card = torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0
        _leave(
            f"loader-{os.getpid()}",
            struct.pack("<3Q", step, (resident - shared) * os.sysconf("SC_PAGESIZE"), card),
        )
    # This tells the supervisor that the run was stopped, and did not fail.
    _leave("stopped", b"")
    sys.exit()


def _no_workers() -> None:
    def load_here(loader: Any) -> None:
        if loader.num_workers:
            _note_applied()
            vars(loader).update(num_workers=0, persistent_workers=False, prefetch_factor=None, timeout=0)

    _before(torch.utils.data.DataLoader, "__iter__", load_here)


def _no_backward() -> None:
    torch.autograd.backward = lambda *_, **__: _note_applied()


def _no_optimizer_step() -> None:
    def step(_: Any, closure: Callable[[], Any] | None = None, **__: Any) -> Any:
        _note_applied()
        # Lightning runs the whole training step in the closure.
        with torch.enable_grad():
            return closure() if closure else None

    def disable(optimizer: Any, *_: Any, **__: Any) -> None:
        optimizer.step = types.MethodType(step, optimizer)

    _before(torch.optim.Optimizer, "__init__", disable)


def _each_step(action: Callable[[], object]) -> None:
    """Runs `action` before each batch, backward pass and outermost call of a model."""
    call_module, thread = torch.nn.Module.__call__, threading.local()

    def act(*_: Any, **__: Any) -> None:
        _note_applied()
        action()

    def call(module: Any, /, *arguments: Any, **options: Any) -> Any:
        if _workload.is_compiling() or getattr(thread, "in_model", False):
            return call_module(module, *arguments, **options)
        act()
        thread.in_model = True
        try:
            return call_module(module, *arguments, **options)
        finally:
            thread.in_model = False

    torch.nn.Module.__call__ = call
    _before(torch.autograd, "backward", act)
    _before(torch.utils.data._utils.fetch._MapDatasetFetcher, "fetch", act)
    _before(torch.utils.data._utils.fetch._IterableDatasetFetcher, "fetch", act)


def _collect_garbage() -> None:
    # Looking through all that torch has just imported would take a tenth of a second each time.
    gc.freeze()
    _each_step(gc.collect)


def _trim_malloc() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        _each_step(lambda: trim(ctypes.c_size_t(0)))


_EXPERIMENTS: dict[str, Callable[..., None]] = {
    "results": _note_results,
    "workload": _workload.watch_models,
    "one-batch": _replay_one_batch,
    "loader-alone": _run_loader_alone,
    "no-workers": _no_workers,
    "no-backward": _no_backward,
    "no-optimizer-step": _no_optimizer_step,
    "collect-garbage": _collect_garbage,
    "trim-malloc": _trim_malloc,
}

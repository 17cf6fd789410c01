"""Tells the native session what only Python knows: torch's CUDA blocks, a notebook's cells, imports."""

import linecache
import os
import sys

if sys.platform != "linux":
    raise ImportError("whyoom watches programs only on Linux; `whyoom check` and `whyoom explain` work here")

# The extension chooses its heap as it loads. In a watched program it must keep out of malloc's.
os.putenv("WHYOOM_WATCHING", "1")
try:
    from whyoom import _native as native
    from whyoom._recorder import library_folders, note_exception, printable
finally:
    os.unsetenv("WHYOOM_WATCHING")

__all__ = ["TorchHook", "begin", "native", "note_exception"]


def begin(name: str, *, tolerance: int | None = None, target: int | None = None) -> native.Session:
    cells = notebook_cells()
    name = next((cell for file, cell, _ in cells or () if file == name), printable(name))
    return native.Session(name, library_folders(), cuda_segments(), cells, tolerance, target)


def cuda_segments() -> list[tuple[int, int, int, list[tuple[int, int]]]]:
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized() or cuda.get_allocator_backend() != "native":
        return []
    segments = []
    for segment in cuda.memory_snapshot():
        address, blocks = segment["address"], []
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                blocks.append((address, block["size"]))
            address += block["size"]
        segments.append((segment["device"], segment["address"], segment["total_size"], blocks))
    return segments


def notebook_cells() -> list[tuple[str, str, str]] | None:
    """The file name, the shown name and the text of each cell that has run; `None` outside IPython."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is None:
        return None
    describe = getattr(shell.compile, "format_code_name", lambda file: None)
    names = ((file, describe(file)) for file in list(linecache.cache))
    return [(file, name[1], printable("".join(linecache.getlines(file)))) for file, name in names if name]


class TorchHook:
    """Hooks torch now, or as soon as its libraries are loaded. As an import hook it finds nothing."""

    def __init__(self) -> None:
        sys.meta_path = [self, *sys.meta_path]
        self.find_spec()

    def find_spec(self, *_: object, **__: object) -> None:
        if "torch._C" in sys.modules:
            native.attach()
            self.remove()

    def remove(self) -> None:
        # A new list, since an import may be going through the old one.
        if self in sys.meta_path:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

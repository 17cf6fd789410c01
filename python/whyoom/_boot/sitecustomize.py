"""Runs at the start of every Python process under `whyoom run`, which puts this folder on PYTHONPATH.

It arranges for the recorder to start if torch is imported, and then steps aside for the user's own
`sitecustomize`. It imports nothing that Python has not loaded already, and the interpreter may be
one that whyoom is not installed in.
"""

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

HERE = os.path.dirname(__file__)


class TorchWatcher:
    """An import hook that leaves finding torch to the others, and acts once it has been imported."""

    def __init__(self) -> None:
        self.glue: "ModuleType | None" = None  # noqa: UP037
        self.is_asking = False
        # Registered first, so that it runs after the program's own exit handlers.
        atexit.register(self.at_exit)

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        # Another hook may ask all the finders too, this one among them.
        if name != "torch" or self.is_asking:
            return None
        others = (getattr(finder, "find_spec", None) for finder in sys.meta_path if finder is not self)
        specs = (find(name, path, target) for find in others if find)
        self.is_asking = True
        try:
            spec: "ModuleSpec | None" = next((spec for spec in specs if spec), None)  # noqa: UP037
        finally:
            self.is_asking = False
        if spec is not None and spec.loader is not None and hasattr(spec.loader, "__dict__"):
            attributes, run = vars(spec.loader), spec.loader.exec_module

            def run_and_attach(module: "ModuleType") -> None:
                attributes.pop("exec_module", None)
                run(module)
                self.attach()

            attributes["exec_module"] = run_and_attach
        return spec

    def attach(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        try:
            self.glue = load_glue()
            self.glue.start()
        except Exception as error:
            self.glue = None
            sys.stderr.write(f"whyoom: this process is not recorded, and goes on: {error}\n")
        if "WHYOOM_SIMULATE" in os.environ:
            __import__("whyoom._simulation")._simulation.after_torch_import()
        if "WHYOOM_EXPERIMENT" in os.environ:
            __import__("whyoom._experiments")._experiments.after_torch_import()

    def at_exit(self) -> None:
        if self.glue is not None:
            self.glue.finish()


def load_glue() -> "ModuleType":
    from importlib import import_module, util

    if "t" in getattr(sys, "abiflags", ""):
        raise ImportError("a free-threaded Python lays its objects out differently; use a build with the GIL")
    if "whyoom" not in sys.modules:
        spec = util.spec_from_file_location("whyoom", os.path.join(os.path.dirname(HERE), "__init__.py"))
        if spec is None or spec.loader is None:
            raise ImportError("whyoom's files are missing")
        sys.modules["whyoom"] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["whyoom"])
    return import_module("whyoom._recorder")


if "WHYOOM_RECORDING" in os.environ or "WHYOOM_SIMULATE" in os.environ:
    sys.meta_path.insert(0, TorchWatcher())  # type: ignore[arg-type, unused-ignore]

# Under nested runs the folder is on the path more than once.
sys.path[:] = [entry for entry in sys.path if not entry.endswith(os.path.join("whyoom", "_boot"))]
sys.path_importer_cache.pop(HERE, None)
del sys.modules["sitecustomize"]
# If the user has none, this raises just what `site` expects in that case.
__import__("sitecustomize")

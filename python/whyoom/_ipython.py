"""The `%%whyoom` and `%whyoom` magics."""

import ast
import gc
import sys
import traceback
from typing import Any

from whyoom._api import Watch, top

USAGE = "use `%%whyoom` at the top of a cell, `%whyoom` for the largest holders, or `%whyoom release`"
AFTER_OUT_OF_MEMORY = (
    "whyoom: IPython keeps this traceback, and so every tensor of the calls that failed. "
    "Run `%whyoom release` before trying again."
)


def load(shell: Any) -> None:
    def whyoom(line: str, cell: str | None = None) -> object:
        """Find out why memory grows or runs out.

        %%whyoom         diagnose this cell
        %whyoom          list the largest holders of memory
        %whyoom release  drop what IPython itself keeps: past results and the last traceback
        """
        word = line.strip()
        if cell is not None and not word:
            return run_cell(shell, cell)
        if cell is not None or word not in ("", "release"):
            raise sys.modules["IPython.core.error"].UsageError(USAGE)
        if word:
            release(shell)
        else:
            show(top())
        return None

    shell.register_magic_function(whyoom, "line_cell")
    if warn_of_traceback not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", warn_of_traceback)


def show(result: object) -> None:
    sys.modules["IPython.display"].display(result)


def run_cell(shell: Any, cell: str) -> object:
    """Runs the cell here, as `%%time` does, so that its exception and its last value are the cell's own."""
    # The comment keeps line numbers as the notebook shows them.
    source = shell.transform_cell(f"# %%whyoom\n{cell}")
    file = shell.compile.cache(source, len(shell.history_manager.input_hist_raw) - 1)
    tree = shell.transform_ast(shell.compile.ast_parse(source, filename=file))
    is_shown = tree.body and isinstance(tree.body[-1], ast.Expr) and not cell.rstrip().endswith(";")
    last = shell.compile(ast.Expression(tree.body.pop().value), file, "eval") if is_shown else None
    body = shell.compile(tree, file, "exec")
    watch = Watch()
    watch._name = file
    try:
        with watch:
            exec(body, shell.user_global_ns, shell.user_ns)
            return last and eval(last, shell.user_global_ns, shell.user_ns)
    finally:
        if watch._report is not None:
            show(watch.report)


def warn_of_traceback(result: Any) -> None:
    if type(getattr(result, "error_in_exec", None)).__name__ == "OutOfMemoryError":
        print(AFTER_OUT_OF_MEMORY, file=sys.stderr)


def release(shell: Any) -> None:
    forget_traceback(shell)
    shell.displayhook.flush()
    # `flush` leaves the copies with which `%who` tells IPython's names from the user's.
    for name in [name for name in shell.user_ns_hidden if name[0] == "_" and not name.strip("_0123456789")]:
        shell.user_ns_hidden[name] = shell.user_ns.get(name)
    gc.collect()
    cuda = sys.modules.get("torch.cuda")
    if cuda is not None and cuda.is_initialized():
        cuda.empty_cache()
    print("whyoom: dropped past results and the last traceback")


def forget_traceback(shell: Any) -> None:
    if last := getattr(sys, "last_traceback", None):
        traceback.clear_frames(last)
    for name in ("last_exc", "last_type", "last_value", "last_traceback"):
        vars(sys).pop(name, None)
    shell.InteractiveTB.tb = shell.last_execution_result = None

"""Find out why a PyTorch program leaks or runs out of memory."""

# Every watched process and every pytest run imports this package, so it loads nothing until it is used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from whyoom._api import Holder, Holders, Report, Watch, step, top, watch, why

__all__ = ["Holder", "Holders", "Report", "Watch", "step", "top", "watch", "why"]

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'whyoom' has no attribute {name!r}")
        from whyoom import _api

        globals()[name] = getattr(_api, name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})


def load_ipython_extension(shell: object) -> None:
    """What `%load_ext whyoom` calls."""
    from whyoom import _ipython

    _ipython.load(shell)

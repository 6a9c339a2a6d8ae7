"""Classes that change one of transformers' models, and that transformers still loads as that model."""

from typing import Any


def variant_of(base: Any, changes: type, **attributes: Any) -> Any:
    """The methods of `changes` come first. It keeps the name and module by which checkpoints are converted."""
    return type(base.__name__, (changes, base), {"__module__": base.__module__, **attributes})

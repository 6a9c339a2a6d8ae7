"""What the grammar engines know of a model's tokens."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Vocabulary:
    """Plain data, so that it can be sent to a helper process."""

    tokenizer_json: str
    """The `tokenizers.Tokenizer`, serialised."""
    size: int
    """The width of the model's logits, which may exceed the tokenizer's length."""
    eos_ids: tuple[int, ...]

"""What the grammar engines know of a model's tokens."""

from dataclasses import dataclass

from tokenizers import Tokenizer

from bulkhead_render.checkpoint import load_checkpoint


@dataclass(frozen=True)
class Vocabulary:
    """Plain data, so that it can be sent to a helper process."""

    tokenizer_json: str
    """The `tokenizers.Tokenizer`, serialised."""
    size: int
    """The width of the model's logits, which may exceed the tokenizer's length."""
    eos_ids: tuple[int, ...]


def load_vocabulary(model: str) -> Vocabulary:
    """From a model's tokenizer alone. Raises OSError or ValueError."""
    checkpoint = load_checkpoint(model, None)
    if not checkpoint.eos_ids:
        raise ValueError("its tokenizer has no EOS token")
    size = Tokenizer.from_str(checkpoint.tokenizer_json).get_vocab_size()
    return Vocabulary(checkpoint.tokenizer_json, size, tuple(dict.fromkeys(checkpoint.eos_ids)))

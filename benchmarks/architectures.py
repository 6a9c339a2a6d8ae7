"""Every causal language model in transformers, as a tiny random model: is it right, or refused?

Right means transformers' greedy tokens in float32 for concurrent prompts, with chunked prefill, prefix reuse,
preemption and drafts. The exit status is 1 if any is neither.
"""

import argparse
import logging
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from bulkhead.errors import ConfigError, first_line
from bulkhead.model.inspection.support import inspect

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.models import generate, tiny_config, tiny_model
from support.parity import NEW_TOKENS, check_against, mixed_prompts

MOST_WEIGHTS = 200e6


def verdict(model_type: str) -> tuple[str, str]:
    try:
        config = tiny_config(model_type)
    except Exception as error:
        return "no tiny model", first_line(error)
    try:
        if inspect(model_type, config).weights > MOST_WEIGHTS:
            return "no tiny model", "it stays large"
    except ConfigError as error:
        return "refused", str(error).partition("): ")[2]
    try:
        reference = tiny_model(model_type)
        expected = [generate(reference, prompt, NEW_TOKENS) for prompt in mixed_prompts()]
    except Exception as error:
        return "no tiny model", f"transformers fails: {first_line(error)}"
    outcome = compare(reference, expected)
    if outcome[0] == "WRONG":
        uncached = [generate(reference, prompt, NEW_TOKENS, use_cache=False) for prompt in mixed_prompts()]
        if uncached != expected and compare(reference, uncached)[0] == "right":
            return "right", "as transformers without its cache; with it, transformers gives other tokens"
    return outcome


def compare(reference: transformers.PreTrainedModel, expected: list[list[int]]) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        reference.save_pretrained(folder)
        try:
            check_against(reference, folder, mixed_prompts(), expected=expected)
        except ConfigError as error:
            return "refused", str(error)
        except AssertionError as error:
            return "WRONG", first_line(error)
    return "right", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    found = defaultdict(list)
    for model_type in parser.parse_args().model_types:
        outcome, reason = verdict(model_type)
        found[outcome].append(model_type)
        print(f"{model_type:28} {outcome:14} {reason}", flush=True)
    print(f"transformers {transformers.__version__}:", {outcome: len(types) for outcome, types in found.items()})
    sys.exit("WRONG" in found)


if __name__ == "__main__":
    main()

"""Every causal language model in transformers, as a tiny random model: is it right, or refused?

Right means transformers' greedy tokens in float32 for concurrent prompts, with chunked prefill, prefix reuse,
preemption and drafts. With --ranks or --stages, it means those tokens from a model that is shared in that way.
With --graphs, it means a few of them from the CUDA path's replayed steps; without a GPU, set TRITON_INTERPRET=1.
The exit status is 1 if any is neither.
"""

import argparse
import logging
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path
from unittest import mock

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from bulkhead.config.settings import Settings
from bulkhead.errors import ConfigError, first_line
from bulkhead.model.cuda.runners import Builder
from bulkhead.model.inspection.support import inspect
from bulkhead.model.loading import load_runner

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.devices import VOCABULARY, WHERE, decode, small_model, small_settings
from support.graphs import Graphs
from support.models import generate, tiny_config, tiny_model
from support.parity import NEW_TOKENS, check_against, mixed_prompts
from support.ranks import ThreadedRunner

MOST_WEIGHTS = 200e6


def verdict(model_type: str, options: argparse.Namespace) -> tuple[str, str]:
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
    outcome = compare(reference, expected, options)
    if outcome[0] == "WRONG":
        uncached = [generate(reference, prompt, NEW_TOKENS, use_cache=False) for prompt in mixed_prompts()]
        if uncached != expected and compare(reference, uncached, options)[0] == "right":
            return "right", "as transformers without its cache; with it, transformers gives other tokens"
    return outcome


def compare(
    reference: transformers.PreTrainedModel, expected: list[list[int]], options: argparse.Namespace
) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        reference.save_pretrained(folder)
        try:
            if options.ranks == options.stages == 1:
                check_against(reference, folder, mixed_prompts(), expected=expected)
            else:
                settings = Settings(model=folder, device="cpu", dtype="float32")
                runner = ThreadedRunner(settings, options.ranks, options.stages)
                assert decode(runner, mixed_prompts(), NEW_TOKENS)[0] == expected, "the ranks give other tokens"
        except ConfigError as error:
            return "refused", str(error)
        except Exception as error:
            return "WRONG", first_line(error)
    return "right", ""


def replayed(model_type: str) -> tuple[str, str]:
    prompts, graphs = [[5, 6, 7, 8], [9]], Graphs()
    try:
        if inspect(model_type, tiny_config(model_type, vocab_size=VOCABULARY)).weights > MOST_WEIGHTS:
            return "no tiny model", "it stays large"
        model = small_model(model_type)
        expected = [generate(model, prompt, 3, use_cache=False) for prompt in prompts]
    except Exception as error:
        return "refused" if isinstance(error, ConfigError) else "no tiny model", first_line(error)[:80]
    try:
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            settings = small_settings(model=folder, dtype="float32", max_num_batched_tokens=4)
            with mock.patch("bulkhead.model.loading.make_builder", lambda *given: Builder(*given[:2], WHERE, graphs)):
                runner = load_runner(settings)
        assert decode(runner, prompts, 3)[0] == expected, "it gives other tokens"
    except ConfigError as error:
        return "refused", str(error)
    except Exception as error:
        return "WRONG", first_line(error)
    return ("right", "") if graphs.replays else ("no graphs", graphs.refusal)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--ranks", type=int, default=1, help="the tensor_parallel_size")
    parser.add_argument("--stages", type=int, default=1, help="the pipeline_parallel_size")
    parser.add_argument("--graphs", action="store_true")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    found = defaultdict(list)
    for model_type in options.model_types:
        outcome, reason = replayed(model_type) if options.graphs else verdict(model_type, options)
        found[outcome].append(model_type)
        print(f"{model_type:28} {outcome:14} {reason}", flush=True)
    print(f"transformers {transformers.__version__}:", {outcome: len(types) for outcome, types in found.items()})
    sys.exit("WRONG" in found)


if __name__ == "__main__":
    main()

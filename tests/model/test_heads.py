"""Draft heads against independent implementations: transformers' `MtpModel`, and the `speculators` package."""

import json
import os
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

from bulkhead.config.settings import Settings
from bulkhead.engine.drafts import Drafter
from bulkhead.errors import ConfigError
from bulkhead.model.batch import Batch, SampleRows, Span, SpanContext
from bulkhead.model.loading import check_models, load_draft_runner, load_runner, load_whole
from bulkhead_render import Guide
from support.engines import Call, assert_nothing_left, make_engine
from support.heads import add_mtp_layer, eagle_layers, save_eagle_head, save_model
from support.models import generate, tiny_config
from support.parity import SQUEEZED, mixed_prompts

pytestmark = pytest.mark.slow

TOKENS = mixed_prompts()[1][:24]
SEEN = 20
"""The model runs this many. The head's three guesses follow the true tokens after them."""


def runners(folder, **options):
    settings = Settings(model=str(folder), device="cpu", dtype="float32", **options)
    target = load_runner(settings, architecture=(whole := load_whole(settings)))
    return target, load_draft_runner(settings, whole, target.capacity)


def check_logits(target, head, expected):
    """`expected` is [3, vocabulary of the head]. Both run in two chunks, and beside another sequence."""
    tables, context = [[3, 1]], SpanContext(states={7: {}, SEEN: {}})
    for start, end in ((0, 7), (7, SEEN)):
        features = target.forward(
            Batch.of([Span([5, 6], 0, [[0]]), Span(TOKENS[start:end], start, tables, context=context)])
        )
        batch = Batch.of([Span([6, 7], 0, [[0]]), Span(TOKENS[start + 1 : end + 1], start, tables, samples=1)])
        forward = head.forward(replace(batch, features=features.features()))
    for depth, logits in enumerate(expected):
        tokens, logprobs = zip(*forward.sample(SampleRows.of(1, logprobs=20)).wait().logprobs[0].top, strict=True)
        assert list(tokens) == logits.topk(20).indices.tolist()
        assert logprobs == pytest.approx(logits.log_softmax(-1)[list(tokens)].tolist(), abs=2e-3)
        batch = Batch.of([Span([TOKENS[SEEN + 1 + depth]], SEEN + depth, tables, samples=1)])
        forward = head.forward(replace(batch, features=forward.features()[-1:], features_are_own=True))


EAGLES = {
    "plain": ("llama", {}, {"draft_vocab_size": 49152}),
    "norm before residual": (
        "llama",
        {},
        {"draft_vocab_size": 500, "norm_before_residual": True, "norm_before_fc": True},
    ),
    "two layers": ("qwen3", {"num_hidden_layers": 2}, {"draft_vocab_size": 64, "fc_norm": True, "norm_output": True}),
    "own taps": ("llama", {}, {"draft_vocab_size": 64, "eagle_aux_hidden_state_layer_ids": [0, 8]}),
}


@pytest.fixture(scope="module")
def eagles(tmp_path_factory):
    folder, jobs, last = tmp_path_factory.mktemp("eagles"), {}, []
    model = save_model("granite", folder, num_hidden_layers=8)
    model.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0]))
    with torch.no_grad():
        hidden = [*model(torch.tensor([TOKENS[:-1]]), output_hidden_states=True).hidden_states[:-1], *last]
    for name, (family, changes, options) in EAGLES.items():
        features = torch.cat([hidden[tap][0] for tap in options.get("eagle_aux_hidden_state_layer_ids", [2, 4, 5])], 1)
        layers = eagle_layers(model.config, family, tie_word_embeddings=False, **changes)
        jobs[name] = layers, options, features, torch.tensor(TOKENS[1:])
    torch.save(jobs, folder / "jobs.pt")
    environment = os.environ | {"PYTHONPATH": str(Path(sys.prefix, "speculators"))}
    script = Path(__file__).with_name("speculators_reference.py")
    subprocess.run([sys.executable, script, folder], env=environment, check=True)
    return folder


@pytest.mark.parametrize(("name", "kernels"), [*((name, "auto") for name in EAGLES), ("own taps", "torch")])
def test_an_eagle_head_has_the_logits_of_speculators(eagles, name, kernels):
    target, head = runners(eagles, draft_model=str(eagles / name), kernels=kernels)
    check_logits(target, head, torch.load(eagles / name / "logits.pt")[:, SEEN - 1])
    kept = load_file(eagles / name / "model.safetensors").get("t2d", torch.zeros(0))
    assert list(head.capacity.token_ids) == kept.nonzero().flatten().tolist()


class MtpReference:
    def __init__(self, folder, layout):
        self.model = model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        if layout == "after the layers":  # its class names the layer's place in the published checkpoint
            model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.4.*"]
        if model.config.model_type == "qwen3_next":  # transformers leaves its MTP layer out
            model.config.mtp_layer_types = ["full_attention"]
        self.head = MtpModel.from_pretrained(model)

    @torch.no_grad()
    def logits(self, tokens, seen):
        """Of the guess after each token past `seen`. The model has run the tokens before."""
        ids, cache = torch.tensor([tokens]), MtpCache(config=self.head.config)
        hidden, positions, found = self.model.model(ids[:, :seen]).last_hidden_state, torch.arange(1, seen + 1), []
        for position in range(seen, len(tokens)):
            hidden = self.head.forward_layer(0, hidden, positions[None], cache, input_ids=ids[:, positions])[:, -1:]
            found.append(self.head.shared_head(hidden)[0, 0])
            positions = torch.tensor([position + 1])
        return found


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("glm4_moe", "after the layers"),
        ("deepseek_v3", "after the layers"),
        ("qwen3_next", "mtp"),
        ("ernie4_5_moe", "by part"),
    ],
)
def test_an_mtp_layer_has_the_logits_of_transformers(family, layout, tmp_path):
    save_model(
        family, tmp_path, **{"layer_types": ["linear_attention", "full_attention"] * 2} if layout == "mtp" else {}
    )
    add_mtp_layer(tmp_path, layout)
    check_logits(*runners(tmp_path, draft_method="mtp"), MtpReference(tmp_path, layout).logits(TOKENS[:-1], SEEN))


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    save_model("glm4_moe", folder := tmp_path_factory.mktemp("mtp"))
    add_mtp_layer(folder)
    return folder


def test_the_engine_gives_a_head_each_token_with_the_hidden_state_before_it(with_mtp, monkeypatch):
    """Across chunks of a prompt, accepted and rejected drafts, and preemption."""
    reference, hints, guessed = MtpReference(with_mtp, "after the layers"), Drafter.hints, []

    def noted(drafter, *arguments):
        found = hints(drafter, *arguments)
        guessed.extend(
            (list(drafter._slots.tokens_of(slot)), [ranked[0] for ranked, _ in hint])
            for slot, hint in found.items()
            if hint
        )
        return found

    monkeypatch.setattr(Drafter, "hints", noted)
    target, head = runners(with_mtp, draft_method="mtp", **SQUEEZED)
    with closing(make_engine(runner=target, draft_runner=head, proposers=(), enable_prefix_caching=False)) as engine:
        calls = [Call(engine, prompt, max_tokens=16, ignore_eos=True) for prompt in mixed_prompts()]
        assert [call.tokens() for call in calls] == [generate(reference.model, each, 16) for each in mixed_prompts()]
        stats = engine.stats()
    assert stats.preemptions and 0 < stats.accepted_tokens < stats.drafted_tokens
    assert max(len(guesses) for _, guesses in guessed) > 1
    for tokens, guesses in guessed:
        assert guesses == [each.argmax().item() for each in reference.logits(tokens + guesses[:-1], len(tokens) - 1)]


def test_seeded_and_guided_answers_are_as_without_a_head_and_a_guides_fault_is_its_own(tmp_path):
    head = save_eagle_head(save_model("llama", tmp_path).config, tmp_path / "head")
    sampled = {"temperature": 1, "seed": 1, "max_tokens": 30}

    def guide(title=""):
        name = {"type": "string", "minLength": 200}
        return Guide(
            "json_schema",
            json.dumps({"title": title, "type": "object", "properties": {"name": name}, "required": ["name"]}),
        )

    def answers(target, head, faults):
        options = {"compiler": "support.compilers:Faulty", "proposers": ()}
        with closing(make_engine(runner=target, draft_runner=head, **options)) as engine:
            plain, guided = Call(engine, "Hi", n=2, **sampled), Call(engine, "Hi", guide(), **sampled)
            for fault in faults:
                assert "injected" in Call(engine, "Hi", guide(fault), **sampled).error
            found = [plain.tokens(0), plain.tokens(1), guided.tokens()]
            assert_nothing_left(engine)
            return found, engine.stats().accepted_tokens

    # Only a draft is rolled back.
    found, accepted = answers(*runners(tmp_path, draft_model=head), ["rollback raise", "fill_mask raise"])
    assert found == answers(*runners(tmp_path), [])[0] and accepted


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"speculators_model_type": "dflash"}, "of the type 'dflash', and only eagle3"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, r"inputs of layers \[1, 2, 9\], but the model has 4"),
        ({"transformer_layer_config": {"model_type": "llama"}}, "made for a model of width 4096"),
        ({"draft_vocab_size": "many"}, "draft_vocab_size in its config.json"),
    ],
)
def test_a_head_that_does_not_suit_is_refused_by_cause(changes, cause, tmp_path):
    (config := tiny_config("llama", num_hidden_layers=4)).save_pretrained(tmp_path)
    file = Path(head := save_eagle_head(config, tmp_path / "head"), "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(ConfigError, match=f"cannot draft with .*{cause}"):
        check_models(Settings(model=str(tmp_path), draft_model=head))


def test_missing_tensors_and_a_head_in_the_models_place_are_refused_by_cause(tmp_path):
    head = save_eagle_head(save_model("llama", tmp_path).config, tmp_path / "head")
    with pytest.raises(ConfigError, match="its checkpoint has no MTP layer"):
        runners(tmp_path, draft_method="mtp")
    with pytest.raises(ConfigError, match="it is a draft head; give it as draft_model"):
        runners(head)
    tensors = load_file(file := Path(head, "model.safetensors"))
    save_file(tensors | {"d2t": tensors["d2t"] + 10**6}, file)
    with pytest.raises(ConfigError, match="needs a d2t"):
        runners(tmp_path, draft_model=head)

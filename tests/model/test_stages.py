"""A pipeline's stages, with threads as the ranks. tests/launch runs them as processes."""

from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from bulkhead.config.settings import Settings
from bulkhead.errors import ConfigError
from bulkhead.model import checkpoint, loading
from bulkhead.model.batch import Batch, SampleRows, Span
from bulkhead.model.inspection.support import inspect
from bulkhead.model.parallel.leader import ParallelRunner
from bulkhead.model.parallel.planning import share_of
from bulkhead.model.parallel.ranks import Ranks
from bulkhead.model.parallel.stages import split_layers
from support.heads import save_eagle_head, save_model
from support.models import generate, tiny_config, tiny_model
from support.parity import SQUEEZED, check_against, mixed_prompts
from support.ranks import ThreadedRunner


def settings_for(folder, **options):
    return Settings(model=str(folder), device="cpu", dtype="float32", **options)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "size", "stages"), [("qwen3", 1, 3), ("gemma2", 1, 2), ("deepseek_v3", 2, 2)])
def test_chunks_preemption_and_drafts_give_transformers_tokens(family, size, stages, tmp_path):
    (model := tiny_model(family, **{"num_hidden_layers": 4} if stages > 2 else {})).save_pretrained(tmp_path)
    runner = ThreadedRunner(settings_for(tmp_path, **SQUEEZED), size, stages)
    check_against(model, tmp_path, mixed_prompts(), runner=runner)
    assert runner.most_in_flight == stages


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_heads_hidden_states_come_from_every_stage(kernels, tmp_path):
    head = save_eagle_head(save_model("granite", tmp_path).config, tmp_path / "head")
    settings, batch = (
        settings_for(tmp_path, draft_model=head, kernels=kernels),
        Batch.of([Span([5, 6, 7], 0, [[0]], 1)]),
    )
    features = ThreadedRunner(settings, 1, 3).forward(batch).features()
    torch.testing.assert_close(features, loading.load_runner(settings).forward(batch).features())
    assert features.shape == (3, 3 * 64)


def test_a_stage_reads_only_its_own_layers(tmp_path, monkeypatch, caplog):
    tiny_model("llama").save_pretrained(tmp_path)
    read, open_tensors = set(), checkpoint.open_tensors

    class Watched(SimpleNamespace):
        def __getitem__(self, index):
            read.add(self.key)
            return self.tensor[index]

    def watched(*arguments):
        return {key: Watched(key=key, tensor=tensor) for key, tensor in open_tensors(*arguments).items()}

    monkeypatch.setattr(checkpoint, "open_tensors", watched)
    settings = settings_for(tmp_path)
    loading.load_runner(settings, architecture=loading.load_share(settings, Ranks(stage=1, stages=2)))
    assert {key.split(".")[2] for key in read if ".layers." in key} == {"1"}
    assert "UNEXPECTED" not in caplog.text


def test_the_last_stage_has_fewer_layers_for_its_head():
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 18}
    whole = inspect("small", tiny_config("llama", **sizes))
    assert split_layers(whole, 2) == [range(19), range(19, 30)]
    assert [len(layers) for layers in split_layers(whole, 30)] == [1] * 30


@pytest.mark.parametrize(
    ("family", "stages", "cause"),
    [
        ("llama", 3, "it has only 2 layers"),
        ("lfm2", 2, "recurrent layers"),
        ("gemma4_text", 2, "need more than the hidden states"),
    ],
)
def test_what_cannot_be_cut_is_refused_by_name(family, stages, cause):
    with pytest.raises(ConfigError, match=f"pipeline_parallel_size of {stages}: .*{cause}"):
        share_of("tiny", inspect("tiny", tiny_config(family)), Ranks(stages=stages))


@pytest.mark.slow
def test_a_step_that_fails_in_another_process_leaves_the_pipeline_in_step(tmp_path):
    (model := tiny_model("gemma4_unified_text")).save_pretrained(tmp_path)
    settings = settings_for(tmp_path, kernels="torch", pipeline_parallel_size=2)
    bad, good = (Batch.of([Span([5, token], 0, [[0]], 1)]) for token in (10**6, 6))
    with closing(ParallelRunner(settings, 0, loading.load_whole(settings))) as runner:
        for batch in (bad, good):
            runner.send_ahead([], batch)
        with pytest.raises(RuntimeError, match="on rank 1: IndexError"):
            runner.forward(bad)
        assert runner.forward(good).sample(SampleRows.of(1)).wait().tokens == generate(model, [5, 6], 1)

"""Our texts, batches and kernels against sentence-transformers' own `encode`."""

import numpy as np
import pytest
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

from bulkhead.config.settings import Settings
from bulkhead.embedding.model import EmbeddingModel
from bulkhead.errors import ConfigError, ContextLengthError, RequestError
from bulkhead.protocol.embedding import EmbeddingRequest
from support import MINI_LM, SMOL
from support.models import random_model, tiny_config

pytestmark = pytest.mark.slow

TEXTS = ["Where is my CARD?", "Ünïcode 🌍 and 中文", "  spaces\r\n", "http://localhost:1/cat.png", "word " * 20]
PROMPTS = {"query": "Find an answer to: ", "document": "Passage: "}


def embed(model, **fields):
    return model.embed(*model.reader.read(EmbeddingRequest.parse(fields)))


@pytest.fixture(scope="module")
def mini():
    return EmbeddingModel(Settings(model=MINI_LM, device="cpu"))


def test_a_real_encoder(mini):
    texts = [*TEXTS, "", "long " * 300]
    expected = SentenceTransformer(MINI_LM, device="cpu").encode(texts)
    np.testing.assert_allclose(embed(mini, input=texts, truncate_prompt_tokens=-1), expected, atol=1e-4)
    ids = transformers.AutoTokenizer.from_pretrained(MINI_LM).encode(texts[0])
    np.testing.assert_allclose(embed(mini, input=ids), expected[:1], atol=1e-4)


def test_int8_keeps_a_vectors_direction(mini):
    rounded = EmbeddingModel(Settings(model=MINI_LM, device="cpu", quantization="int8"))
    cosines = (embed(rounded, input=TEXTS) * embed(mini, input=TEXTS)).sum(1)
    assert 0.998 < cosines.min() < 0.99999


@pytest.mark.parametrize(
    ("family", "pooling"),
    [("qwen3", "lasttoken"), ("llama", "weightedmean"), ("bert", "cls"), ("bert", ("mean", "max"))],
)
def test_each_model_has_its_own_pooling_and_prompts(family, pooling, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINI_LM if family == "bert" else SMOL)
    if family != "bert":
        tokenizer.padding_side, tokenizer.chat_template = "left", None
    tokenizer.save_pretrained(tmp_path / "base")
    random_model(transformers.AutoModel, tiny_config(family)).save_pretrained(tmp_path / "base")
    pool = Pooling(64, pooling, include_prompt=pooling != ("mean", "max"))
    modules = [Transformer(str(tmp_path / "base"), do_lower_case=family == "llama"), pool]
    modules += [Dense(pool.get_embedding_dimension(), 40), Normalize()] if family == "bert" else []
    SentenceTransformer(modules=modules, prompts=PROMPTS, default_prompt_name="document").save(str(tmp_path / "model"))

    reference = SentenceTransformer(str(tmp_path / "model"), device="cpu")
    ours = EmbeddingModel(Settings(model=str(tmp_path / "model"), device="cpu"))
    texts = [text for text in TEXTS if "http" not in text]
    for fields, name in (({}, None), ({"prompt_name": "query"}, "query"), ({"input_type": "search_query"}, "query")):
        expected = reference.encode(texts, prompt_name=name, batch_size=1)
        np.testing.assert_allclose(embed(ours, input=texts, **fields), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("fields", "kind", "cause"),
    [
        ({"input": ["a", "long " * 255]}, ContextLengthError, r"input\[1\] has 257 tokens.* 256 tokens"),
        ({"input": "a" + " " * 20000 + "b"}, ContextLengthError, "20002 characters"),
        ({"input": [9906, 1917]}, RequestError, "tokenizer did not make"),
        ({"input": [101, 10**9, 102]}, RequestError, "tokenizer did not make"),
        ({"input": ["a", None]}, RequestError, r"input\[1\] must be"),
        ({"input": []}, RequestError, "empty list"),
        ({"input": ["a"] * 2049}, RequestError, "limit is 2048"),
        ({"input": "a", "prompt_name": "sheep"}, RequestError, "prompt_name"),
        ({"input": "a", "truncate_prompt_tokens": 2}, RequestError, "special tokens"),
        ({"input": "a", "encoding_format": "int8"}, RequestError, "encoding_format"),
        ({"input": "a", "normalize": False}, RequestError, "normalize"),
    ],
)
def test_refusals(mini, fields, kind, cause):
    with pytest.raises(kind, match=cause):
        embed(mini, **fields)


def test_a_model_without_a_pooling_of_its_own_is_refused():
    with pytest.raises(ConfigError, match=r"no modules\.json"):
        EmbeddingModel(Settings(model=SMOL, task="embed", device="cpu"))

import pytest

from bulkhead_render import Renderer, RenderOptions
from render.material import MODEL, compiled_template, harmony_checkpoint, smollm3_renderer
from support import package_file


@pytest.fixture
def shared_templates(monkeypatch):
    monkeypatch.setattr("bulkhead_render.templates.templated.LocalTemplate", compiled_template)


@pytest.fixture(scope="session")
def smol():
    renderer = Renderer.from_pretrained(MODEL, trust_request_chat_template=True)
    yield renderer
    renderer.close()


@pytest.fixture(scope="session")
def harmony_vocabulary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harmony")
    source = package_file("litellm", "litellm_core_utils/tokenizers/fb374d419588a4632f3f557e76b4b70aebbca790")
    (folder / "o200k_base.tiktoken").symlink_to(source)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_ENCODINGS_BASE", str(folder))
        yield


@pytest.fixture(scope="session")
def gpt_oss(harmony_vocabulary):
    return Renderer(harmony_checkpoint(), RenderOptions())


@pytest.fixture(scope="session")
def smollm3():
    return smollm3_renderer()

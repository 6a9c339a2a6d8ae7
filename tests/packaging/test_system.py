import pytest

from bulkhead import system
from bulkhead.config.settings import Settings


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": "1000000"}),
        ("0::/pod/box", {"pod/memory.max": "1000000", "pod/box/memory.max": "max"}),
        ("4:memory:/docker/1f\n0::/", {"memory/memory.limit_in_bytes": "1000000"}),
    ],
    ids=["v2", "v2, limited from above", "v1"],
)
def test_memory_is_that_of_the_cgroup(tmp_path, monkeypatch, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(system, "_CGROUPS", tmp_path)
    monkeypatch.setattr(system, "_MEMBERSHIP", tmp_path / "membership")
    assert system.usable_memory() == 1000000


@pytest.mark.parametrize(
    ("device", "kind", "chosen"), [("auto", "GPU", "cuda"), ("auto", "CPU", "cpu"), ("cpu", "GPU", "cpu")]
)
def test_the_device_follows_the_instances_kind(device, kind, chosen):
    assert Settings(model="x", device=device).on_instance(kind).device == chosen

"""Codex CLI and Claude Code, as their npm packages run by default. The argument is the gateway's address.

Each gets an empty home and project. Codex's commands run in its read-only sandbox, and Claude Code is denied all that
needs permission.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAMS = Path(__file__).resolve().with_name("node_modules") / ".bin"
QUESTION = "What is the capital of France? Answer in words, without a tool."
SECONDS = 900


def run(url: str, command: list[str], variables: dict[str, str]) -> str:
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as project:
        # As a proxy, the gateway refuses whatever else a program would send to its maker.
        environment = {"PATH": os.environ["PATH"], "HOME": home, "HTTPS_PROXY": url, "NO_PROXY": "127.0.0.1"}
        result = subprocess.run(
            [PROGRAMS / command[0], *command[1:]],
            cwd=project,
            env=environment | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=SECONDS,
        )
    assert result.returncode == 0, (result.stdout + result.stderr)[-400:]
    return result.stdout


def codex(url: str, model: str = "llm") -> str:
    settings = {
        "model_provider": "bulkhead",
        "model_providers.bulkhead.name": "Bulkhead",
        "model_providers.bulkhead.base_url": f"{url}/v1",
        "model_providers.bulkhead.env_key": "OPENAI_API_KEY",
        "model_providers.bulkhead.stream_idle_timeout_ms": SECONDS * 1000,  # a CPU reads its prompt slowly
        **dict.fromkeys(("check_for_update_on_startup", "analytics.enabled", "feedback.enabled"), False),
        **dict.fromkeys(("features.plugins", "features.apps"), False),  # these fetch catalogues
    }
    flags = [f"--config={name}={json.dumps(value)}" for name, value in settings.items()]
    command = ["codex", "exec", "--skip-git-repo-check", "--sandbox=read-only", f"--model={model}", *flags, QUESTION]
    return run(url, command, {"OPENAI_API_KEY": "none"})


def codex_as_for_openai(url: str) -> str:
    """For a model that it knows, it adds `text.verbosity`, a tool with a grammar, and a search for tools."""
    return codex(url, "gpt-5.5")


def claude_code(url: str) -> str:
    quiet = dict.fromkeys(("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_AUTOUPDATER", "DISABLE_TELEMETRY"), "1")
    variables = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "none"} | quiet
    variables |= {f"ANTHROPIC_DEFAULT_{name}_MODEL": "llm" for name in ("OPUS", "SONNET", "HAIKU")}  # for subagents
    return run(url, ["claude", "--print", "--model=llm", "--permission-mode=dontAsk", QUESTION], variables)


if __name__ == "__main__":
    failures = 0
    for agent in (codex, codex_as_for_openai, claude_code):
        try:
            answer = agent(sys.argv[1]).strip()
            assert "Paris" in answer, answer
            print(f"ok      {agent.__name__}: {answer!r:.200}", flush=True)
        except (AssertionError, subprocess.TimeoutExpired) as error:
            failures += 1
            print(f"FAILED  {agent.__name__}: {error!r:.600}", flush=True)
    sys.exit(bool(failures))

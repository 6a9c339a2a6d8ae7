"""Whether today's client libraries get a typed answer and a tool call by default, and coding agents an answer.

They are installed into `clients/`, apart from the project, and are told nothing but the address. It needs Node.js.
The server's default temperature is 0, so that a failure is the format's and not the luck of a small model.
"""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

from servers import bulkhead

FOLDER = Path(__file__).with_name("clients")
PYTHON = FOLDER / ".venv" / "bin" / "python"
GREEDY = '--set=override_generation_config={"temperature": 0}'


def install_python_libraries() -> None:
    if not PYTHON.exists():
        venv.create(FOLDER / ".venv", with_pip=True)
    subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", "-r", FOLDER / "requirements.txt"], check=True)


def install_npm_packages() -> None:
    subprocess.run(["npm", "install", "--silent", "--no-package-lock", "--no-audit"], cwd=FOLDER, check=True)


def check_libraries(model: str) -> int:
    with bulkhead(model, [GREEDY]) as server:
        environment = os.environ | {
            **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{server.url}/v1"),
            **dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL"), server.url),
            **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "none"),
            "TRITON_URL": server.triton_url,
            # Or these two would call their makers' servers.
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        }
        commands = ([PYTHON, "libraries.py"], ["node", "vercel.mjs"])
        return max([subprocess.run(command, cwd=FOLDER, env=environment).returncode for command in commands])


def check_coding_agents(model: str) -> int:
    with bulkhead(model, [GREEDY, "--served-model-name=gpt-5.5"]) as server:
        return subprocess.run([sys.executable, FOLDER / "coding_agents.py", server.url]).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument(
        "--agent-model", default="ibm-granite/granite-4.0-350m", help="for the coding agents, whose prompts are long"
    )
    parser.add_argument("--only", choices=("libraries", "agents"))
    args = parser.parse_args()
    install_npm_packages()
    statuses = []
    if args.only != "agents":
        install_python_libraries()
        statuses.append(check_libraries(args.model))
    if args.only != "libraries":
        statuses.append(check_coding_agents(args.agent_model))
    return max(statuses)


if __name__ == "__main__":
    sys.exit(main())

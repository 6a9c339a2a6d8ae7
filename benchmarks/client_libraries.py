"""Whether today's client libraries get a typed answer and a tool call by their default calls.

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


def install() -> None:
    if not PYTHON.exists():
        venv.create(FOLDER / ".venv", with_pip=True)
    subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", "-r", FOLDER / "requirements.txt"], check=True)
    subprocess.run(["npm", "install", "--silent", "--no-package-lock", "--no-audit"], cwd=FOLDER, check=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    model = parser.parse_args().model
    install()
    with bulkhead(model, ['--set=override_generation_config={"temperature": 0}']) as server:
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


if __name__ == "__main__":
    sys.exit(main())

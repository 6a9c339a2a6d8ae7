"""How many values of real receipts are right: without a guide, with ours, and with a peer's.

DATA has one JSON object a line: a receipt's "text", and its "company", "date" (ISO), "address" and "total" (a number).
An answer without a guide is read as a person would read it, with the day first. Spoilt is the share of the
values that are right without a guide, and wrong with one.
"""

import argparse
import json
import re
import shlex
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import servers
from dateutil import parser as dates

TEXT = {"type": "string"}
FIELDS = {"company": TEXT, "date": TEXT | {"format": "date"}, "address": TEXT, "total": {"type": "number"}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
GUIDED = {"response_format": {"type": "json_schema", "json_schema": {"name": "record", "schema": SCHEMA}}}
TASK = "Extract the company, date, address and total of this receipt. Answer in JSON with those four keys."


def extract(url: str, text: str, fields: dict) -> dict:
    messages = [{"role": "user", "content": f"Receipt:\n{text}\n\n{TASK}"}]
    body = json.dumps({"model": "llm", "messages": messages, "temperature": 0, "max_tokens": 160, **fields}).encode()
    request = urllib.request.Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=1800) as reply:
        content = json.load(reply)["choices"][0]["message"]["content"]
    try:
        return json.JSONDecoder().raw_decode(content, content.index("{"))[0]
    except ValueError:
        return {}


def leniently(key: str, value: object) -> object:
    try:
        if key == "date":
            return dates.parse(value, dayfirst=not re.match(r"\d{4}-", value), ignoretz=True).date().isoformat()
        return float(re.sub(r"[^\d.-]", "", value)) if key == "total" else value
    except (TypeError, ValueError, OverflowError):
        return value


def comparable(value: object) -> object:
    """Apart from case, spacing and punctuation."""
    return re.sub(r"[\W_]+", "", value.lower()) if isinstance(value, str) else value


def marks(url: str, receipts: list[dict], fields: dict) -> list[bool]:
    with ThreadPoolExecutor(16) as pool:
        records = list(pool.map(lambda receipt: extract(url, receipt["text"], fields), receipts))
    if not fields:
        records = [{key: leniently(key, value) for key, value in record.items()} for record in records]
    pairs = zip(records, receipts, strict=True)
    return [comparable(record.get(key)) == comparable(receipt[key]) for record, receipt in pairs for key in FIELDS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--serve-flags", default="--quantization int8")
    parser.add_argument("--locale", default="en-MY")
    parser.add_argument("--peer", metavar="URL", help="an OpenAI-compatible server of the same model")
    parser.add_argument("--adapter", metavar="FOLDER", help="score only guided answers, with this LoRA adapter")
    parser.add_argument("--guided-only", action="store_true", help="score only guided answers")
    args = parser.parse_args()
    receipts = [json.loads(line) for line in args.data.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    flags = shlex.split(args.serve_flags) + ([f"--lora-modules=adapter={args.adapter}"] if args.adapter else [])
    with_locale = GUIDED | {"structured_outputs": {"locale": args.locale}}
    with servers.bulkhead(args.model, flags) as server:
        if args.adapter or args.guided_only:
            guided = marks(server.url, receipts, with_locale | {"model": "adapter" if args.adapter else "llm"})
            print(f"Bulkhead, {args.locale}: {sum(guided) / len(guided):.3f} right")
            return
        free = marks(server.url, receipts, {})
        print(f"No guide: {sum(free) / len(free):.3f} right", flush=True)
        runs = {
            f"Bulkhead, {args.locale}": (server.url, with_locale),
            "Bulkhead": (server.url, GUIDED),
            **({"The peer": (args.peer, GUIDED)} if args.peer else {}),
        }
        for name, (url, fields) in runs.items():
            guided = marks(url, receipts, fields)
            spoilt = sum(was_right and not is_right for was_right, is_right in zip(free, guided, strict=True))
            print(f"{name}: {sum(guided) / len(guided):.3f} right, {spoilt / sum(free):.3f} spoilt", flush=True)


if __name__ == "__main__":
    main()

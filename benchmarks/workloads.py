"""Seeded requests, and a client that times them against any OpenAI-compatible server."""

import json
import random
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import jsonschema

PEOPLE = ["Maren Olsen", "Tariq Haddad", "Yuki Mori", "Paulo Reis", "Ingrid Vogel", "Sam Okafor", "Lucia Ferri"]
PLACES = ["Bergen", "Porto", "Kyoto", "Accra", "Quebec", "Hobart", "Krakow", "Tucson", "Cork"]
THINGS = ["violin", "telescope", "kayak", "typewriter", "bicycle", "tent", "camera", "microscope"]
CONDITIONS = ["new", "worn", "damaged"]
INSTRUCTIONS = (
    "You work at a lending library for equipment. Each message is a line from the front desk's log. Turn it into "
    "one JSON record for the catalogue, using the log's own words and numbers for every value. Add nothing that "
    "the line does not say, and write nothing but the record."
)
GOSSIP = [
    "{person} says that the road to {place} will stay closed for the rest of the month.",
    "A postcard from {place} shows an old {thing}, and now hangs beside the door.",
    "Nobody in {place} remembers who taught {person} to mend a {thing} so quickly.",
]


@dataclass(frozen=True)
class Job:
    body: dict
    schema: dict | None = None
    truth: dict = field(default_factory=dict)


@dataclass
class Result:
    job: Job
    status: int = 200
    text: str = ""
    tokens: int = 0
    times: list[float] = field(default_factory=list)
    """When the request was sent, then when each piece of text came."""

    @property
    def record(self) -> dict | None:
        """The answer, if it satisfies the schema."""
        try:
            jsonschema.validate(record := json.loads(self.text), self.job.schema)
        except (ValueError, jsonschema.ValidationError):
            return None
        return record


def guided(schema: dict) -> dict:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "record", "schema": schema}}}


def gossip(rng: random.Random, sentences: int) -> str:
    """Text that no other request shares, and that records no loan."""
    return " ".join(
        rng.choice(GOSSIP).format(person=rng.choice(PEOPLE), place=rng.choice(PLACES), thing=rng.choice(THINGS))
        for _ in range(sentences)
    )


def loan(rng: random.Random, unseen: bool = False, preamble: str = "") -> Job:
    """With `unseen`, the schema is one that the server has never compiled."""
    truth = {
        "borrower": rng.choice(PEOPLE),
        "item": rng.choice(THINGS),
        "branch": rng.choice(PLACES),
        "days": rng.randrange(2, 90),
        "condition": rng.choice(CONDITIONS),
    }
    line = "{borrower} borrowed the {item} from the {branch} branch for {days} days. Its condition is {condition}."
    properties = {name: {"type": "string", "maxLength": 48} for name in ("borrower", "item", "branch")}
    properties["days"] = {"type": "integer", "minimum": 1, "maximum": rng.randrange(100, 10**6) if unseen else 365}
    properties["condition"] = {"enum": CONDITIONS}
    schema = {"type": "object", "properties": properties, "required": list(truth), "additionalProperties": False}
    ask = f"{preamble}Log: {line.format(**truth)}\nKeys: {', '.join(truth)}"
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": ask}]
    return Job({"messages": messages, "temperature": 0, "max_tokens": 200, **guided(schema)}, schema, truth)


def condition(rng: random.Random) -> Job:
    truth = {"condition": rng.choice(CONDITIONS)}
    schema = {"type": "object", "properties": {"condition": {"enum": CONDITIONS}}, "required": ["condition"]}
    schema["additionalProperties"] = False
    ask = f"Log: {gossip(rng, 6)} The {rng.choice(THINGS)} came back {truth['condition']}.\nKeys: condition"
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": ask}]
    return Job({"messages": messages, "temperature": 0, "max_tokens": 40, **guided(schema)}, schema, truth)


def letter(rng: random.Random) -> Job:
    ask = f"Write a letter to {rng.choice(PEOPLE)} about taking a {rng.choice(THINGS)} to {rng.choice(PLACES)}."
    sampling = {"temperature": 0.7, "top_p": 0.9, "top_k": 50, "min_p": 0, "max_tokens": 80, "ignore_eos": True}
    return Job({"messages": [{"role": "user", "content": ask}], **sampling})


WORKLOADS: dict[str, Callable[[random.Random], Job]] = {
    "json": loan,
    "new-schema": lambda rng: loan(rng, unseen=True),
    "document": lambda rng: loan(rng, preamble=f"News: {gossip(rng, 45)}\n\n"),
    "label": condition,
    "chat": letter,
}


def send(url: str, job: Job, model: str = "llm", key: str = "none") -> Result:
    body = job.body | {"model": model, "stream": True, "stream_options": {"include_usage": True}}
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    result = Result(job, times=[time.perf_counter()])
    try:
        with urllib.request.urlopen(request, timeout=300) as response:
            if response.headers.get_content_type() == "application/json":  # a peer that cannot stream
                whole = json.load(response)
                result.text = whole["choices"][0]["message"]["content"]
                result.tokens = whole["usage"]["completion_tokens"]
            for line in response:
                if not line.startswith(b"data: {"):
                    continue
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    result.status = 0
                result.tokens = (chunk.get("usage") or {}).get("completion_tokens", result.tokens)
                if chunk.get("choices") and (text := chunk["choices"][0]["delta"].get("content")):
                    result.text += text
                    result.times.append(time.perf_counter())
    except OSError as error:
        result.status = error.code if isinstance(error, urllib.error.HTTPError) else 0
    return result


def run(url: str, jobs: Sequence[Job], clients: int, model: str = "llm") -> tuple[float, list[Result]]:
    """The score, in valid answers a second or, without a schema, tokens a second; and the results."""
    begun = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        results = list(pool.map(lambda job: send(url, job, model), jobs))
    seconds = time.perf_counter() - begun
    done = sum((each.record is not None) if each.job.schema else each.tokens for each in results if each.status == 200)
    return done / seconds, results

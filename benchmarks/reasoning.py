"""A real model through the gateway: it reasons within a budget, answers to a schema, and calls a tool unforced.

It prints each answer, and its exit status is 1 if one is wrong. SmolLM3-3B takes about 7 GB of memory.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator

import openai
import pydantic
from servers import bulkhead

BUDGET = 96
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The current weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


class Item(pydantic.BaseModel):
    name: str
    quantity: int


class Order(pydantic.BaseModel):
    items: list[Item]
    total_quantity: int


def user(text: str) -> list[dict]:
    return [{"role": "user", "content": text}]


def checks(client: openai.OpenAI, model: str) -> Iterator[tuple[str, bool, object]]:
    common = {"model": model, "temperature": 0, "max_tokens": 400}
    reply = client.chat.completions.parse(
        messages=user("Mia orders 3 apples, and twice as many pears as apples. Give her order as JSON."),
        response_format=Order,
        extra_body={"thinking_token_budget": BUDGET},
        **common,
    )
    message, reasoned = reply.choices[0].message, reply.usage.completion_tokens_details.reasoning_tokens
    yield f"reasons within {BUDGET} tokens", 0 < reasoned <= BUDGET + 1, (reasoned, message.reasoning_content)
    quantities = {item.name.lower().removesuffix("s"): item.quantity for item in message.parsed.items}
    right = quantities == {"apple": 3, "pear": 6} and message.parsed.total_quantity == 9
    yield "answers to the schema", right, message.content

    for thinks in (False, True):
        options = {"chat_template_kwargs": {"enable_thinking": thinks}, "thinking_token_budget": BUDGET}
        with_tools = {"tools": [WEATHER], "extra_body": options, **common}
        messages = user("What is the weather like in Lisbon right now?")
        message = client.chat.completions.create(messages=messages, **with_tools).choices[0].message
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
        right = calls == [("get_weather", {"city": "Lisbon"})]
        yield f"calls a tool unforced, {'after' if thinks else 'without'} reasoning", right, message
        if right and not thinks:
            messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "23 °C, sunny"}]
            message = client.chat.completions.create(messages=messages, **with_tools).choices[0].message
            yield "uses the tool's result", "23" in (message.content or ""), message


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    model, failed = parser.parse_args().model, False
    with bulkhead(model, ["--max-model-len=4096"]) as server:
        print(f"Ready after {server.start_seconds:.0f} s")
        begun = time.monotonic()
        for name, right, answer in checks(openai.OpenAI(base_url=f"{server.url}/v1", api_key="none"), model):
            print(f"{'ok   ' if right else 'WRONG'} {time.monotonic() - begun:4.0f} s  {name}: {answer!r}", flush=True)
            failed |= not right
    sys.exit(failed)


if __name__ == "__main__":
    main()

"""The official OpenAI client against `bulkhead serve`: a typed answer, a streamed tool call, and a refusal.

python client_examples/openai_sdk.py [--url http://127.0.0.1:9000/v1]
"""

import argparse
import os
from typing import Literal

import openai
from pydantic import BaseModel, Field


class Order(BaseModel):
    customer: str = Field(max_length=40)
    quantity: int = Field(ge=1, le=99)
    status: Literal["pending", "shipped", "cancelled"]


class SetLamp(BaseModel):
    """Switch a lamp on or off."""

    room: Literal["kitchen", "porch"]
    on: bool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:9000/v1")
    client = openai.OpenAI(base_url=parser.parse_args().url, api_key=os.environ.get("BULKHEAD_API_KEY") or "none")

    completion = client.chat.completions.parse(
        model="llm",
        messages=[{"role": "user", "content": "Make a record of this: Hana Ito ordered 3 lamps, and we shipped them."}],
        response_format=Order,
        temperature=0,
    )
    print("parsed:", repr(completion.choices[0].message.parsed))

    with client.chat.completions.stream(
        model="llm",
        messages=[{"role": "user", "content": "Switch the porch lamp on."}],
        tools=[openai.pydantic_function_tool(SetLamp)],
        tool_choice="required",
        parallel_tool_calls=False,
        temperature=0,
    ) as stream:
        for event in stream:
            if event.type == "tool_calls.function.arguments.done":
                print("called:", repr(event.parsed_arguments))

    try:
        client.chat.completions.create(
            model="llm",
            messages=[{"role": "user", "content": "Give a room number."}],
            extra_body={"structured_outputs": {"regex": "([0-9]{3}"}},
        )
    except openai.BadRequestError as error:
        print("refused:", error.response.json()["error"]["message"])


if __name__ == "__main__":
    main()

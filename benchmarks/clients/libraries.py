"""Python's client libraries by their default calls. They take the addresses from the environment."""

import json
import os
import sys

import agents
import anthropic
import instructor
import langchain.agents
import litellm
import openai
import pydantic_ai
from langchain.chat_models import init_chat_model
from pydantic import BaseModel


class Loan(BaseModel):
    borrower: str
    item: str
    days: int


class Place(BaseModel):
    city: str


RECORD = "Record this loan: Ada borrowed the kayak for 12 days."
LOAN = Loan(borrower="Ada", item="kayak", days=12)
QUESTION = "What is the weather in Bergen?"
ABOUT = "Get the current weather in a city."
asked = []


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    asked.append(city)
    return "17 degrees and foggy"


def user(text):
    return [{"role": "user", "content": text}]


def is_right(loan):
    assert loan == LOAN, loan


def tells_the_weather(text):
    assert asked[:1] == ["Bergen"] and "17" in text, (asked, text)


def openai_parse():
    is_right(openai.OpenAI().responses.parse(model="llm", input=RECORD, text_format=Loan).output_parsed)


def openai_stream():
    with openai.OpenAI().responses.stream(model="llm", input=RECORD, text_format=Loan) as stream:
        is_right(stream.get_final_response().output_parsed)


def openai_tool():
    client = openai.OpenAI()
    tools = [openai.pydantic_function_tool(Place, name="get_weather", description=ABOUT)]
    first = client.responses.parse(model="llm", input=QUESTION, tools=tools)
    call = next(item for item in first.output if item.type == "function_call")
    result = {
        "type": "function_call_output",
        "call_id": call.call_id,
        "output": get_weather(call.parsed_arguments.city),
    }
    second = client.responses.parse(model="llm", input=[result], tools=tools, previous_response_id=first.id)
    tells_the_weather(second.output_text)


def anthropic_parse():
    message = anthropic.Anthropic().messages.parse(
        model="llm", max_tokens=200, messages=user(RECORD), output_format=Loan
    )
    is_right(message.parsed_output)


def anthropic_tool():
    tools = [anthropic.beta_tool(get_weather)]
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model="llm", max_tokens=200, messages=user(QUESTION), tools=tools
    )
    tells_the_weather(runner.until_done().content[0].text)


def pydantic_ai_typed():
    for model in ("openai:llm", "anthropic:llm"):
        is_right(pydantic_ai.Agent(model, output_type=Loan).run_sync(RECORD).output)


def pydantic_ai_tool():
    tells_the_weather(pydantic_ai.Agent("openai:llm", tools=[get_weather]).run_sync(QUESTION).output)


def openai_agents_typed():
    is_right(agents.Runner.run_sync(agents.Agent("clerk", model="llm", output_type=Loan), RECORD).final_output)


def openai_agents_tool():
    agent = agents.Agent("forecaster", model="llm", tools=[agents.function_tool(get_weather)])
    tells_the_weather(agents.Runner.run_sync(agent, QUESTION).final_output)


def langchain_typed():
    for model in ("openai:llm", "anthropic:llm"):
        is_right(init_chat_model(model).with_structured_output(Loan).invoke(RECORD))


def langchain_tool():
    state = langchain.agents.create_agent("openai:llm", tools=[get_weather]).invoke({"messages": user(QUESTION)})
    tells_the_weather(state["messages"][-1].text)


def instructor_typed():
    for model in ("openai/llm", "anthropic/llm"):
        is_right(
            Loan(**instructor.from_provider(model).create(response_model=Loan, messages=user(RECORD)).model_dump())
        )


def litellm_typed():
    completion = litellm.completion("openai/llm", user(RECORD), response_format=Loan)
    is_right(Loan.model_validate_json(completion.choices[0].message.content))


def litellm_tool():
    function = {"name": "get_weather", "description": ABOUT, "parameters": Place.model_json_schema()}
    completion = litellm.completion("openai/llm", user(QUESTION), tools=[{"type": "function", "function": function}])
    assert json.loads(completion.choices[0].message.tool_calls[0].function.arguments) == {"city": "Bergen"}


def litellm_triton():
    for route in ("llm/generate", "llm_infer/infer"):
        address = f"{os.environ['TRITON_URL']}/v2/models/{route}"
        completion = litellm.completion("triton/llm", user("One, two, three,"), api_base=address, max_tokens=4)
        assert "four" in (text := completion.choices[0].message.content), (route, text)


CHECKS = [
    *(openai_parse, openai_stream, openai_tool, anthropic_parse, anthropic_tool),
    *(pydantic_ai_typed, pydantic_ai_tool, openai_agents_typed, openai_agents_tool, langchain_typed, langchain_tool),
    *(instructor_typed, litellm_typed, litellm_tool, litellm_triton),
]

if __name__ == "__main__":
    failures = 0
    for check in CHECKS:
        asked.clear()
        try:
            check()
            print(f"ok      {check.__name__}", flush=True)
        except Exception as error:
            failures += 1
            print(f"FAILED  {check.__name__}: {error!r:.400}", flush=True)
    sys.exit(bool(failures))

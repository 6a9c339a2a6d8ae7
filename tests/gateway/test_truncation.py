"""`truncate_prompt_tokens` through the gateway."""


def test_the_echo_of_a_truncated_prompt_is_what_the_model_read(openai_client):
    answer = openai_client.completions.create(
        model="llm",
        prompt="one two three four",
        max_tokens=1,
        echo=True,
        logprobs=0,
        temperature=0,
        extra_body={"truncate_prompt_tokens": 2},
    )
    assert answer.usage.prompt_tokens == 2 and answer.choices[0].text.startswith(" three four")
    assert answer.choices[0].logprobs.tokens[:2] == [" three", " four"] and len(answer.choices[0].logprobs.tokens) == 3


def test_tokenize_counts_what_is_kept_of_a_prompt(openai_client):
    url, body = openai_client.base_url.join("/tokenize"), {"prompt": "one two three", "truncate_prompt_tokens": 2}
    answer = openai_client.post(str(url), body=body | {"return_token_strs": True}, cast_to=object)
    assert answer["token_strs"] == ["Ġtwo", "Ġthree"]

"""Drives a server of SmolLM2 with the official client. http.rs starts the server, and passes its URL and key."""

import sys

import openai

client = openai.OpenAI(base_url=sys.argv[1], api_key=sys.argv[2], max_retries=0)
QUESTION = {
    "model": "any",
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
}


def chat():
    whole = client.chat.completions.create(**QUESTION, stop=["."], logprobs=True, top_logprobs=2)
    choice = whole.choices[0]
    assert (choice.message.content, choice.finish_reason) == ("The capital of France is Paris", "stop"), choice
    first = choice.logprobs.content[0]
    assert first.token == first.top_logprobs[0].token == "The" and first.logprob > first.top_logprobs[1].logprob

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**QUESTION, **options, max_completion_tokens=6)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
    assert chunks[0].choices[0].delta.role == "assistant" and chunks[-1].choices[0].finish_reason == "length"
    assert last.choices == [] and last.usage.completion_tokens == 6
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1

    with client.chat.completions.stream(**QUESTION, n=3, max_completion_tokens=6, logprobs=True) as stream:
        for _ in stream:
            pass
        answers = stream.current_completion_snapshot.choices
    assert [(answer.index, answer.message.content) for answer in answers] == [
        (index, choice.message.content) for index in range(3)
    ]
    assert [len(answer.logprobs.content) for answer in answers] == [6, 6, 6]


def completions():
    request = {"model": "any", "prompt": ["One, two,", "Monday,"], "max_tokens": 6, "n": 2, "seed": 3, "temperature": 2}
    whole = [choice.text for choice in client.completions.create(**request).choices]
    streamed = [""] * 4
    for chunk in client.completions.create(**request, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == whole and len(set(whole)) > 2, (streamed, whole)


def scoring():
    """As lm-eval-harness asks, and as it reads the answer."""

    def ids(text):
        url = sys.argv[1].removesuffix("/v1") + "/tokenize"
        return client.post(url, body={"content": text}, cast_to=object)["tokens"]

    context = "Monday, Tuesday,"
    texts = [f"{context} Wednesday", f"{context} lorries"]
    prompts = [ids(text) for text in texts]
    reply = client.completions.create(model="any", prompt=prompts, echo=True, logprobs=1, max_tokens=1, temperature=0)
    verdicts = []
    for text, prompt, choice in zip(texts, prompts, reply.choices, strict=True):
        logprobs = choice.logprobs
        assert choice.text.startswith(text) and len(logprobs.token_logprobs) == len(prompt) + 1
        assert logprobs.token_logprobs[0] is None and logprobs.top_logprobs[0] is None
        assert all(
            choice.text[at:].startswith(token) for at, token in zip(logprobs.text_offset, logprobs.tokens, strict=True)
        )
        scores, tops = (values[len(ids(context)) : -1] for values in (logprobs.token_logprobs, logprobs.top_logprobs))
        verdicts.append((sum(scores), all(score == max(top.values()) for score, top in zip(scores, tops, strict=True))))
    assert verdicts[0][0] > verdicts[1][0] + 5 and [greedy for _, greedy in verdicts] == [True, False], verdicts


def errors():
    for other, request, expected in [
        (client.with_options(api_key="wrong"), QUESTION, openai.AuthenticationError),
        (client, QUESTION | {"top_p": 3}, openai.BadRequestError),
    ]:
        try:
            other.chat.completions.create(**request)
        except expected:
            continue
        raise AssertionError(f"no {expected.__name__}")


assert [model.id for model in client.models.list()] == ["smol"]
chat()
completions()
scoring()
errors()

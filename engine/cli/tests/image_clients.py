"""An image on each chat route, by the official clients. images.rs passes the server's URL and a folder of pictures."""

import base64
import sys
from pathlib import Path

import anthropic
import openai

QUESTION = "What does it show?"
GREEDY = {"model": "any", "extra_body": {"temperature": 0, "ignore_eos": True}}
ANSWER_TOKENS = 12
client = openai.OpenAI(base_url=f"{sys.argv[1]}/v1", api_key="none", max_retries=0)
other = anthropic.Anthropic(base_url=sys.argv[1], api_key="none", max_retries=0)


def chat(data: str, from_tool: bool) -> tuple[int, str]:
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}", "detail": "auto"}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]
    if from_tool:
        call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": "c", "content": [image]}
        messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "tool_calls": [call]}, result]
    reply = client.chat.completions.create(**GREEDY, messages=messages, max_tokens=ANSWER_TOKENS)
    return reply.usage.prompt_tokens, reply.choices[0].message.content


def responses(data: str, from_tool: bool) -> tuple[int, str]:
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{data}", "detail": "auto"}
    items = [{"role": "user", "content": [image, {"type": "input_text", "text": QUESTION}]}]
    if from_tool:
        call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "c", "output": [image]}
        items = [{"role": "user", "content": QUESTION}, call, result]
    reply = client.responses.create(**GREEDY, input=items, max_output_tokens=ANSWER_TOKENS)
    assert client.responses.input_tokens.count(model="any", input=items).input_tokens == reply.usage.input_tokens
    return reply.usage.input_tokens, reply.output_text


def messages(data: str, from_tool: bool) -> tuple[int, str]:
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    turns = [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]
    if from_tool:
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]}
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [image]}]}
        turns = [{"role": "user", "content": QUESTION}, call, result]
    with other.messages.stream(**GREEDY, messages=turns, max_tokens=ANSWER_TOKENS) as stream:
        reply = stream.get_final_message()
    tokens = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    assert other.messages.count_tokens(model="any", messages=turns).input_tokens == tokens
    return tokens, reply.content[-1].text


for from_tool in (False, True):
    replies = []
    for name in ("picture.png", "checks.png"):
        data = base64.b64encode(Path(sys.argv[2], name).read_bytes()).decode()
        # The three dialects come to one prompt, and so to one answer.
        [reply] = {route(data, from_tool) for route in (chat, responses, messages)}
        replies.append(reply)
    (small, about_small), (large, about_large) = replies
    assert large - small == 10 * 8 - 4 * 3 and about_small != about_large, replies

"""A streamed round trip of a tool call on each chat route, by the official clients. http.rs passes the server's URL."""

import json
import sys

import anthropic
import openai

QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
FUNCTION = {"name": "weather", "parameters": SCHEMA}
RESULT = "It is snowing in Paris."
GREEDY = {"model": "any", "extra_body": {"temperature": 0, "thinking_budget_tokens": 4}}
client = openai.OpenAI(base_url=f"{sys.argv[1]}/v1", api_key="none", max_retries=0)


def chat():
    def ask(messages, choice):
        tools = [{"type": "function", "function": FUNCTION}]
        with client.chat.completions.stream(**GREEDY, messages=messages, tools=tools, tool_choice=choice) as stream:
            return stream.get_final_completion().choices[0]

    first = ask([QUESTION], {"type": "function", "function": {"name": "weather"}})
    [call] = first.message.tool_calls
    assert first.finish_reason == "tool_calls" and first.message.reasoning_content, first
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Paris"}), call
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    return ask([QUESTION, first.message.to_dict(), result], "none").message.content


def responses():
    def ask(items, choice):
        tools = [{"type": "function", **FUNCTION}]
        with client.responses.stream(**GREEDY, input=items, tools=tools, tool_choice=choice) as stream:
            return stream.get_final_response()

    thought, call = ask([QUESTION], {"type": "function", "name": "weather"}).output
    assert thought.type == "reasoning" and (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    return ask([QUESTION, thought.to_dict(), call.to_dict(), result], "none").output_text


def messages():
    other = anthropic.Anthropic(base_url=sys.argv[1], api_key="none", max_retries=0)
    request = {"tools": [{"name": "weather", "input_schema": SCHEMA}], "model": "any"}

    def ask(messages, choice):
        with other.messages.stream(**request | GREEDY, messages=messages, tool_choice=choice, max_tokens=64) as stream:
            return stream.get_final_message()

    first = ask([QUESTION], {"type": "tool", "name": "weather"})
    thought, call = first.content
    assert first.stop_reason == "tool_use" and thought.thinking and call.input == {"city": "Paris"}, first
    counted = other.messages.count_tokens(**request, messages=[QUESTION]).input_tokens
    assert counted == first.usage.input_tokens + first.usage.cache_read_input_tokens
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT}]}
    return ask([QUESTION, {"role": "assistant", "content": first.content}, result], {"type": "none"}).content[-1].text


# The three dialects come to one prompt, and so to one answer.
answers = [chat(), responses(), messages()]
assert answers[0] and len(set(answers)) == 1, answers

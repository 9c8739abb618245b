#!/usr/bin/env python3
"""Checks `offload serve` with the official openai and anthropic packages, and the chat with a terminal.

Usage: check_server.py OFFLOAD [unittest's arguments]. It needs Linux, and starts its own servers on loopback.
The model is a fixture with random weights, so every call and schema that comes out right was enforced.
The checks that need no client are in tests/suite/server.
"""

import json
import os
import pty
import re
import select
import subprocess
import sys
import tempfile
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import anthropic
import openai
import pydantic

FIXTURES = Path(__file__).resolve().parents[2] / "tests/fixtures"
MODEL = [str(FIXTURES / "llama"), "--gpu=off", "--kv=f32", "--threads=1", "--temperature=0"]
# What transformers answers.
REFERENCE = json.loads((FIXTURES / "llama.chat.json").read_text())
PROMPT_TOKENS = len(REFERENCE["prompt_token_ids"])
SYSTEM: Any = {"role": "system", "content": REFERENCE["system"]}
QUESTION: Any = {"role": "user", "content": REFERENCE["question"]}
KEY = "a-key"
PATIENCE_S = 120
offload = ""


class Forecast(pydantic.BaseModel):
    """The schema of the tests' tool calls and structured answers."""

    model_config = pydantic.ConfigDict(extra="forbid")
    city: Literal["Oslo", "Lima"]
    hourly: bool


SCHEMA: Any = Forecast.model_json_schema()


def until(condition: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + PATIENCE_S
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return outcome


class ServerTestCase(unittest.TestCase):
    """A server for each test, with clients that check every response against their own types."""

    def serve(self, flags: str = "") -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.log = self.folder / "log"
        command = [offload, "serve", *MODEL, "--port", "0", *flags.split()]
        command += [] if "--context" in flags else ["--context", "2048"]
        with self.log.open("w") as log:
            self.server = subprocess.Popen(command, stderr=log, env=os.environ | {"OFFLOAD_API_KEY": KEY})
        self.addCleanup(self.server.wait)
        self.addCleanup(self.server.kill)
        until(lambda: "tokens\n" in self.log.read_text() or self.server.poll() is not None)
        self.port = int(until(lambda: re.search(r"http://127.0.0.1:(\d+)", self.log.read_text()))[1])
        url = f"http://127.0.0.1:{self.port}"
        options: Any = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
        self.openai = self.enterContext(openai.OpenAI(base_url=f"{url}/v1", **options))
        self.anthropic = self.enterContext(anthropic.Anthropic(base_url=url, **options))


class ChatCompletions(ServerTestCase):
    def test_whole_streamed_and_cached_answers_are_those_of_transformers(self) -> None:
        self.serve()
        ask: Any = {"model": "any", "messages": [SYSTEM, QUESTION], "max_completion_tokens": 24}
        whole = self.openai.chat.completions.create(**ask)
        self.assertEqual(whole.choices[0].message.content, REFERENCE["text"])
        self.assertEqual(whole.choices[0].finish_reason, "length")
        self.assertEqual((whole.usage.prompt_tokens, whole.usage.completion_tokens), (PROMPT_TOKENS, 24))
        *chunks, last = self.openai.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
        self.assertEqual("".join(chunk.choices[0].delta.content or "" for chunk in chunks), REFERENCE["text"])
        self.assertEqual((last.choices, last.usage.prompt_tokens_details.cached_tokens), ([], PROMPT_TOKENS - 1))
        self.assertNotIn(REFERENCE["question"], self.log.read_text())

    def test_completions_and_models(self) -> None:
        self.serve()
        ask: Any = {"model": "any", "prompt": REFERENCE["prompt_token_ids"], "max_tokens": 24}
        self.assertEqual(self.openai.completions.create(**ask).choices[0].text, REFERENCE["text"])
        # The package's type wants a finish_reason in every chunk, which the API does not send.
        with openai.OpenAI(base_url=self.openai.base_url, api_key=KEY) as lenient:
            chunks = lenient.completions.create(**ask, stream=True)
            self.assertEqual("".join(chunk.choices[0].text for chunk in chunks), REFERENCE["text"])
        self.assertEqual([model.id for model in self.openai.models.list()], ["llama"])

    def test_log_probabilities_of_several_answers(self) -> None:
        self.serve()
        ask: Any = {"model": "any", "messages": [SYSTEM, QUESTION], "max_tokens": 4, "n": 2, "top_logprobs": 3}
        whole = self.openai.chat.completions.create(**ask, logprobs=True).choices
        self.assertEqual([len(choice.logprobs.content[3].top_logprobs) for choice in whole], [3, 3])
        chunks = self.openai.chat.completions.create(**ask, logprobs=True, stream=True)
        scored = [chunk.choices[0] for chunk in chunks if chunk.choices[0].logprobs and chunk.choices[0].index == 1]
        self.assertEqual([each for choice in scored for each in choice.logprobs.content], whole[1].logprobs.content)

    def test_embeddings_in_both_encodings(self) -> None:
        self.serve()
        ask: Any = {"model": "any", "input": ["Hi", "Ho"]}
        floats = self.openai.embeddings.create(**ask, encoding_format="float")
        # The package asks for base64, which its own type does not allow.
        with openai.OpenAI(base_url=self.openai.base_url, api_key=KEY) as lenient:
            self.assertEqual(lenient.embeddings.create(**ask).data, floats.data)
        self.assertEqual([len(item.embedding) for item in floats.data], [64, 64])

    def test_tool_round_trip(self) -> None:
        self.serve()
        ask: Any = {"model": "any", "tools": [openai.pydantic_function_tool(Forecast)], "parallel_tool_calls": False}
        with self.openai.chat.completions.stream(**ask, messages=[QUESTION], tool_choice="required") as stream:
            streamed = stream.get_final_completion().choices[0]
        first = self.openai.chat.completions.create(**ask, messages=[QUESTION], tool_choice="required")
        [call] = first.choices[0].message.tool_calls
        self.assertEqual((streamed.finish_reason, first.choices[0].finish_reason), ("tool_calls", "tool_calls"))
        arguments = Forecast.model_validate_json(call.function.arguments)
        self.assertEqual([each.function.parsed_arguments for each in streamed.message.tool_calls or []], [arguments])
        result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
        messages: Any = [QUESTION, first.choices[0].message, result]
        second = self.openai.chat.completions.create(**ask, messages=messages, max_tokens=4)
        self.assertGreaterEqual(second.usage.prompt_tokens_details.cached_tokens, first.usage.prompt_tokens)

    def test_an_answer_follows_its_schema(self) -> None:
        self.serve()
        answer = self.openai.chat.completions.parse(model="any", messages=[QUESTION], response_format=Forecast)
        self.assertIsInstance(answer.choices[0].message.parsed, Forecast)

    def test_errors_raise_the_matching_exceptions(self) -> None:
        self.serve("--context 64")
        create = self.openai.chat.completions.create
        with self.assertRaises(openai.BadRequestError) as caught:
            create(model="any", messages=[SYSTEM, QUESTION, QUESTION, QUESTION], stream=True)
        self.assertEqual(caught.exception.code, "context_length_exceeded")
        self.assertRaises(openai.BadRequestError, create, model="any", messages=[QUESTION], temperature=-1)
        self.assertRaises(openai.AuthenticationError, self.openai.with_options(api_key="b-key").models.list)
        self.assertRaises(openai.NotFoundError, self.openai.files.list)
        full = create(model="any", messages=[QUESTION], max_tokens=10**9, extra_body={"ignore_eos": True})
        self.assertEqual(full.usage and full.usage.total_tokens, 64)


class Responses(ServerTestCase):
    def test_whole_and_streamed_answers_are_those_of_transformers(self) -> None:
        self.serve()
        ask: Any = {"model": "any", "instructions": SYSTEM["content"], "input": [QUESTION], "max_output_tokens": 24}
        whole = self.openai.responses.create(**ask)
        self.assertEqual((whole.output_text, whole.status), (REFERENCE["text"], "incomplete"))
        self.assertEqual((whole.usage.input_tokens, whole.usage.output_tokens), (PROMPT_TOKENS, 24))
        events = list(self.openai.responses.create(**ask, stream=True))
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        self.assertEqual(("".join(deltas), events[-1].response.output_text), (REFERENCE["text"],) * 2)
        self.assertEqual([event.sequence_number for event in events], list(range(len(events))))

    def test_tool_round_trip(self) -> None:
        self.serve()
        tools = [{"type": "web_search"}, {"type": "function", "name": "forecast", "parameters": SCHEMA, "strict": True}]
        ask: Any = {"model": "any", "tools": tools}
        choice: Any = {"type": "function", "name": "forecast"}
        with self.openai.responses.stream(**ask, input=[QUESTION], tool_choice=choice) as stream:
            first: Any = stream.get_final_response()
        [call] = first.output
        Forecast.model_validate_json(call.arguments)
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
        items: Any = [QUESTION, call, result]
        second = self.openai.responses.create(**ask, input=items, max_output_tokens=16)
        self.assertGreaterEqual(second.usage.input_tokens_details.cached_tokens, first.usage.input_tokens)

    def test_namespace_and_custom_tool(self) -> None:
        self.serve()
        tools: Any = [
            {"type": "namespace", "name": "files", "description": "", "tools": [{"type": "custom", "name": "patch"}]}
        ]
        # Token 4 is the quotation mark, which ends the input before the context is full.
        ask: Any = {
            "model": "any",
            "tools": tools,
            "parallel_tool_calls": False,
            "extra_body": {"logit_bias": {4: 100}},
        }
        with self.openai.responses.stream(**ask, input=[QUESTION], tool_choice="required") as stream:
            first: Any = stream.get_final_response()
        [call] = first.output
        self.assertEqual((call.type, call.namespace, call.name), ("custom_tool_call", "files", "patch"))
        result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}
        items: Any = [QUESTION, call, result]
        second = self.openai.responses.create(**ask, input=items, max_output_tokens=4)
        self.assertGreaterEqual(second.usage.input_tokens_details.cached_tokens, first.usage.input_tokens)

    def test_an_answer_follows_its_schema_and_bad_requests_are_refused(self) -> None:
        self.serve()
        answer = self.openai.responses.parse(model="any", input="Hi", text_format=Forecast)
        self.assertIsInstance(answer.output_parsed, Forecast)
        create = self.openai.responses.create
        self.assertRaises(openai.BadRequestError, create, model="any", input="Hi", previous_response_id=answer.id)
        with self.assertRaises(openai.BadRequestError) as caught:
            create(model="any", input="x" * 3000)
        self.assertEqual(caught.exception.code, "context_length_exceeded")


class Messages(ServerTestCase):
    def test_whole_and_streamed_answers_are_those_of_transformers(self) -> None:
        self.serve()
        system = [{"type": "text", "text": text} for text in ["x-anthropic-billing-header: 1", SYSTEM["content"]]]
        ask: Any = {"model": "any", "system": system, "messages": [QUESTION]}
        self.assertEqual(self.anthropic.messages.count_tokens(**ask).input_tokens, PROMPT_TOKENS)
        whole = self.anthropic.messages.create(**ask, max_tokens=24)
        self.assertEqual((whole.content[0].text, whole.stop_reason), (REFERENCE["text"], "max_tokens"))
        with self.anthropic.messages.stream(**ask, max_tokens=24, stop_sequences=["never", "atemi"]) as stream:
            self.assertEqual("".join(stream.text_stream), REFERENCE["text"].split("atemi")[0])
            last = stream.get_final_message()
        self.assertEqual((last.stop_reason, last.stop_sequence), ("stop_sequence", "atemi"))
        self.assertEqual((last.usage.input_tokens, last.usage.cache_read_input_tokens), (1, PROMPT_TOKENS - 1))

    def test_tool_round_trip(self) -> None:
        self.serve()
        tools = [{"type": "web_search_20250305", "name": "web_search"}, {"name": "forecast", "input_schema": SCHEMA}]
        ask: Any = {"model": "any", "tools": tools}
        choice: Any = {"type": "any", "disable_parallel_tool_use": True}
        with self.anthropic.messages.stream(**ask, messages=[QUESTION], tool_choice=choice, max_tokens=300) as stream:
            first: Any = stream.get_final_message()
        [call] = first.content
        self.assertEqual((first.stop_reason, call.name), ("tool_use", "forecast"))
        Forecast.model_validate(call.input)
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
        result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Rain"}, image]}
        messages: Any = [QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        second = self.anthropic.messages.create(**ask, messages=messages, max_tokens=4)
        self.assertGreaterEqual(second.usage.cache_read_input_tokens, first.usage.input_tokens)

    def test_errors_raise_the_matching_exceptions(self) -> None:
        self.serve("--context 32")
        ask: Any = {"model": "any", "max_tokens": 1, "messages": [QUESTION] * 3}
        self.assertRaisesRegex(anthropic.BadRequestError, "prompt is too long", self.anthropic.messages.create, **ask)
        stranger = self.anthropic.with_options(api_key="b-key")
        self.assertRaisesRegex(anthropic.AuthenticationError, "authentication_error", stranger.messages.create, **ask)


class Thinking(ServerTestCase):
    def test_thinking_is_separate_from_the_answer_in_every_protocol(self) -> None:
        with tempfile.NamedTemporaryFile("w") as template:
            template.write("{{ messages[0].content }}{% if enable_thinking is not false %}<think>{% endif %}")
            template.flush()
            self.serve(f"--chat-template {template.name}")
            ask: Any = {"model": "any", "messages": [QUESTION], "max_tokens": 16}
            message = self.openai.chat.completions.create(**ask).choices[0].message
        thinking = message.reasoning_content
        self.assertTrue(thinking and not message.content)
        *_, last = self.openai.responses.create(model="any", input=[QUESTION], max_output_tokens=16, stream=True)
        self.assertEqual(json.loads(last.to_json())["response"]["output"][0]["content"][0]["text"], thinking)
        with self.anthropic.messages.stream(**ask, thinking={"type": "adaptive"}) as stream:
            self.assertEqual(stream.get_final_message().content[0].to_dict()["thinking"], thinking)
        off = {"chat_template_kwargs": {"enable_thinking": False}}
        self.assertTrue(self.openai.chat.completions.create(**ask, extra_body=off).choices[0].message.content)


class TerminalChat(unittest.TestCase):
    """Types into the chat of `offload run` through a pseudo-terminal."""

    # The editor turns bracketed paste on for each line, and off after it.
    READY = r"\x1b\[\?2004h.*> "

    def start(self, *flags: str) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory(prefix="a chat ")))
        self.process, self.terminal = pty.fork()
        if self.process == 0:
            os.execve(offload, [offload, "run", *MODEL, "--ignore-eos", *flags], os.environ | {"TERM": "xterm"})
        self.addCleanup(os.close, self.terminal)
        self.type_and_await("", self.READY)

    def type_and_await(self, keys: str, pattern: str) -> None:
        os.write(self.terminal, keys.encode())
        shown = b""
        while not re.search(pattern.encode(), shown, re.DOTALL):
            self.assertTrue(select.select([self.terminal], [], [], PATIENCE_S)[0], shown)
            shown += os.read(self.terminal, 4096)

    def enter(self, line: str, reply: str = "", prompt: str = READY) -> None:
        self.type_and_await(f"{line}\r", rf"\x1b\[\?2004l.*{reply}.*{prompt}")

    def saved(self) -> list[str]:
        self.enter(f"/save '{self.folder}/chat.json'", "saved")
        return [message["content"] for message in json.loads((self.folder / "chat.json").read_text())["messages"]]

    def tearDown(self) -> None:
        os.write(self.terminal, b"\x04")
        self.assertEqual(os.waitpid(self.process, 0)[1], 0)

    def test_ctrl_c_stops_the_answer_and_the_next_turn_reuses_the_last(self) -> None:
        self.start("--context", "100000")
        # The second question is the first again, from the history.
        for question, report in [("Hi\r", r"prompt \d+ at"), ("\x1b[A\x1b[A\r", r"prompt \d+ \(\d+ cached\)")]:
            self.type_and_await(question, r"\x1b\[\?2004l.{40}")
            self.type_and_await("\x03", self.READY)
            self.enter("/report", report)

    def test_multiline_input_files_save_load_and_undo(self) -> None:
        self.start("-n", "2", "--logit-bias", "35+200", "--system", "Be brief")
        self.enter("/undo", "no message yet")
        for line in ['"""one', "", "/two"]:
            self.enter(line, prompt=r"\x1b\[\?2004h.*\. ")
        self.enter('"""', "AA")
        notes = self.folder / "my notes.txt"
        notes.write_bytes("\ufeffcafé\r\nthé\r\n".encode())
        self.enter("/file " + str(notes).replace(" ", r"\ "), "next message")
        self.enter("Why?", "AA")
        self.enter("/retry", "AA")
        whole = ["Be brief", "one\n\n/two", "AA", "my notes.txt:\ncafé\nthé\n\nWhy?", "AA"]
        self.assertEqual(self.saved(), whole)
        self.enter("/clear")
        self.enter(f"/load {self.folder}/chat.json", "loaded 5")
        self.enter(f"/load {notes}", "not an offload chat")
        self.enter(f"/save {notes}", "error")
        self.assertIn("thé", notes.read_text("utf-8"))
        self.enter("/undo", "took back")
        self.assertEqual(self.saved(), whole[:3])

    def test_a_full_context_offers_to_drop_the_oldest_turns(self) -> None:
        self.start("-n", "2", "--logit-bias", "35+200", "--system", "S", "--context", "256")
        first, second, third = (mark * 80 for mark in "#$%")
        self.enter(first, "AA")
        self.enter(second, "AA")
        for reply, outcome, kept in [("n", "left out", [first, second]), ("", "AA", [third])]:
            self.enter(third, "Drop the oldest 2 of 3", prompt=r"\[Y/n\] ")
            self.enter(reply, outcome)
            self.assertEqual(self.saved(), ["S", *(turn for message in kept for turn in [message, "AA"])])


if __name__ == "__main__":
    offload = sys.argv.pop(1)
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
    unittest.main()

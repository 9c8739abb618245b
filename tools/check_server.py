#!/usr/bin/env python3
"""Checks `offload serve` with the official openai and anthropic packages, and the chat with a terminal.

Usage: check_server.py OFFLOAD [unittest's arguments]. It needs Linux, and starts its own servers on loopback.
The model is a fixture with random weights, so every call and schema that comes out right was enforced.
"""

import http.client
import json
import os
import pty
import random
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import anthropic
import openai
import pydantic

FIXTURES = Path(__file__).resolve().parent.parent / "tests/fixtures"
MODEL = [str(FIXTURES / "llama"), "--gpu=off", "--kv=f32", "--threads=1", "--temperature=0"]
# What transformers answers.
REFERENCE = json.loads((FIXTURES / "llama.chat.json").read_text())
PROMPT_TOKENS = len(REFERENCE["prompt_token_ids"])
SYSTEM: Any = {"role": "system", "content": REFERENCE["system"]}
QUESTION: Any = {"role": "user", "content": REFERENCE["question"]}
ENDLESS = {"messages": [QUESTION], "ignore_eos": True, "stream": True}
CHAT = "/v1/chat/completions"
KEY = "a-key"
PATIENCE_S = 120
offload = ""


class Forecast(pydantic.BaseModel):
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


class Served(unittest.TestCase):
    """A server for each test, with clients that check every response against their own types."""

    def serve(self, flags: str = "", key: str = KEY) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.log, self.key = self.folder / "log", key
        command = [offload, "serve", *MODEL, "--port", "0", *flags.split()]
        command += [] if "--context" in flags else ["--context", "2048"]
        with self.log.open("w") as log:
            self.server = subprocess.Popen(command, stderr=log, env=os.environ | {"OFFLOAD_API_KEY": key})
        self.addCleanup(self.server.wait)
        self.addCleanup(self.server.kill)
        until(lambda: "tokens\n" in self.log.read_text() or self.server.poll() is not None)
        self.port = int(until(lambda: re.search(r"http://127.0.0.1:(\d+)", self.log.read_text()))[1])
        url = f"http://127.0.0.1:{self.port}"
        options: Any = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
        self.openai = self.enterContext(openai.OpenAI(base_url=f"{url}/v1", **options))
        self.anthropic = self.enterContext(anthropic.Anthropic(base_url=url, **options))

    def send(self, path: str, body: Any = None, **headers: str) -> http.client.HTTPResponse:
        """Closing the response closes the connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        headers |= {"x-api-key": self.key, "Connection": "close"}
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection.getresponse()

    def status(self, path: str, body: Any = None, **headers: str) -> int:
        with self.send(path, body, **headers) as response:
            return response.status

    def get(self, path: str) -> Any:
        with self.send(path) as response:
            return json.load(response)


class ChatCompletions(Served):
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
        self.assertEqual((self.get("/plan")["context"], self.get("/timings")["generated_tokens"]), (2048, 48))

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

    def test_schema(self) -> None:
        self.serve()
        answer = self.openai.chat.completions.parse(model="any", messages=[QUESTION], response_format=Forecast)
        self.assertIsInstance(answer.choices[0].message.parsed, Forecast)

    def test_errors(self) -> None:
        self.serve("--context 64")
        create = self.openai.chat.completions.create
        with self.assertRaises(openai.BadRequestError) as caught:
            create(model="any", messages=[SYSTEM, QUESTION, QUESTION, QUESTION], stream=True)
        self.assertEqual(caught.exception.code, "context_length_exceeded")
        self.assertRaises(openai.BadRequestError, create, model="any", messages=[QUESTION], temperature=-1)
        self.assertRaises(openai.AuthenticationError, self.openai.with_options(api_key="b-key").models.list)
        self.assertRaises(openai.NotFoundError, self.openai.embeddings.create, model="any", input="a")
        full = create(model="any", messages=[QUESTION], max_tokens=10**9, extra_body={"ignore_eos": True})
        self.assertEqual(full.usage and full.usage.total_tokens, 64)


class Responses(Served):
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

    def test_schema_and_errors(self) -> None:
        self.serve()
        answer = self.openai.responses.parse(model="any", input="Hi", text_format=Forecast)
        self.assertIsInstance(answer.output_parsed, Forecast)
        create = self.openai.responses.create
        self.assertRaises(openai.BadRequestError, create, model="any", input="Hi", previous_response_id=answer.id)
        with self.assertRaises(openai.BadRequestError) as caught:
            create(model="any", input="x" * 3000)
        self.assertEqual(caught.exception.code, "context_length_exceeded")


class Messages(Served):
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

    def test_errors(self) -> None:
        self.serve("--context 32")
        ask: Any = {"model": "any", "max_tokens": 1, "messages": [QUESTION] * 3}
        self.assertRaisesRegex(anthropic.BadRequestError, "prompt is too long", self.anthropic.messages.create, **ask)
        stranger = self.anthropic.with_options(api_key="b-key")
        self.assertRaisesRegex(anthropic.AuthenticationError, "authentication_error", stranger.messages.create, **ask)


class Server(Served):
    def test_thinking_comes_apart_in_every_protocol(self) -> None:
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
        with self.anthropic.messages.stream(**ask) as stream:
            self.assertEqual(stream.get_final_message().content[0].to_dict()["thinking"], thinking)
        off = {"chat_template_kwargs": {"enable_thinking": False}}
        self.assertTrue(self.openai.chat.completions.create(**ask, extra_body=off).choices[0].message.content)

    def test_guards(self) -> None:
        self.serve("--max-request 2KiB --allow-host proxy.test", key="")
        hosts = ["localhost:1", "[::1]", "proxy.test", "other.test", "localhost.other.test"]
        self.assertEqual([self.status("/health", Host=host) for host in hosts], [200, 200, 200, 403, 403])
        self.assertEqual(self.status(CHAT, ENDLESS, Origin="https://other.test"), 403)
        self.assertEqual([self.status(CHAT, body) for body in [None, b"{", b" " * 3000]], [405, 400, 413])
        # It is refused before anything listens.
        environment = os.environ | {"OFFLOAD_API_KEY": ""}
        refused = subprocess.run(
            [offload, "serve", "absent.gguf", "--host", "0.0.0.0", "--port", "0"],
            capture_output=True,
            env=environment,
            check=False,
        )
        self.assertEqual((refused.returncode, b"--api-key" in refused.stderr), (2, True))

    def test_a_body_past_a_limit_or_in_another_encoding_is_refused_with_the_cause(self) -> None:
        self.serve()
        ask = {"messages": [QUESTION], "max_tokens": 1}

        def nested(depth: int) -> Any:
            return {"type": "array", "items": nested(depth - 1)} if depth > 1 else {"type": "null"}

        def shaped(depth: int) -> Any:
            return ask | {"response_format": {"type": "json_schema", "schema": nested(depth - 2)}}

        for body, cause in [
            (shaped(128), "nested more than 127"),
            (ask | {"unknown": [0] * 2_000_000}, "more than 2000000 JSON values"),
            (ask | {"stop": ["a"] * 65}, "at most 64 stop strings"),
            (ask | {"stop": "a" * 1025}, "at most 1024"),
            (json.dumps(ask).encode("utf-16"), "UTF-16"),
        ]:
            with self.send(CHAT, body) as response:
                self.assertEqual(response.status, 400)
                self.assertIn(cause, json.load(response)["error"]["message"])
        deep_tool = {"function": {"name": "f", "parameters": nested(123)}}
        brackets = {"role": "user", "content": '\\"' + "[" * 200}
        for body in [json.dumps(ask).encode("utf-8-sig"), ask | {"tools": [deep_tool]}, ask | {"messages": [brackets]}]:
            with self.send(CHAT, body) as response:
                self.assertTrue(response.status == 200 or b"too long" in response.read())
        # Whether or not so deep a schema can be enforced, the server lives on.
        self.assertIn(self.status(CHAT, shaped(127)), [200, 400])

    def test_system_and_developer_messages_become_one(self) -> None:
        self.serve()
        parts = [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}]
        ask: Any = {"model": "any", "max_tokens": 8}
        apart, joined = (
            self.openai.chat.completions.create(**ask, messages=[*system, QUESTION])
            for system in [parts, [SYSTEM | {"content": "A\n\nB"}]]
        )
        self.assertEqual(joined.usage.prompt_tokens_details.cached_tokens, apart.usage.prompt_tokens - 1)
        self.assertEqual(joined.choices[0].message.content, apart.choices[0].message.content)

    def test_a_full_queue_is_refused_and_a_client_that_leaves_frees_its_place(self) -> None:
        self.serve("--parallel 1 --queue 1 --context 100000")
        with self.send(CHAT, ENDLESS):
            silent = http.client.HTTPConnection("127.0.0.1", self.port)
            silent.request("POST", CHAT, json.dumps(ENDLESS | {"stream": False}), {"x-api-key": KEY})
            until(lambda: self.get("/timings")["waiting"] == 1)
            self.assertRaises(openai.RateLimitError, self.openai.responses.create, model="any", input="Hi")
            silent.close()
        until(lambda: self.get("/timings")["cancelled"] == 2)
        self.assertEqual(self.status(CHAT, {"messages": [QUESTION], "max_tokens": 1}), 200)

    def test_sigterm_lets_running_requests_finish(self) -> None:
        self.serve()
        with self.send(CHAT, ENDLESS | {"max_tokens": 1000}) as response:
            self.server.send_signal(signal.SIGTERM)
            self.assertRegex(response.read().decode(), r'"finish_reason":"length".*\n\ndata: \[DONE\]\n\n$')
        self.assertEqual(self.server.wait(PATIENCE_S), 0)

    def mixed_request(self, seed: int) -> None:
        chance = random.Random(seed)
        path = chance.choice([CHAT, "/v1/completions", "/v1/responses", "/v1/messages"])
        text = "".join(chance.choices("ab é<|>", k=chance.randrange(1, 20)))
        message: Any = {"role": "user", "content": text}
        body: Any = {"messages": [message], "prompt": text, "input": text, "max_tokens": chance.randrange(8)}
        body |= {"stream": chance.random() < 0.5, "temperature": 1, "seed": seed}
        kind = chance.choices(["plain", "schema", "cut", "mistyped", "cancelled"], [10, 1, 2, 4, 3])[0]
        if kind == "schema":
            body["response_format"] = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
        elif kind == "cut":
            body = json.dumps(body).encode()[: chance.randrange(40)]
        elif kind == "mistyped":
            target = chance.choice([body, message])
            key = chance.choice([*target, "tools", "tool_choice", "stop", "system", "logit_bias"])
            target[key] = chance.choice([None, -1, 1e30, "", [], [None], [[]], {}, [{"type": 1}], {"999": 1}])
        elif kind == "cancelled":
            body |= {"stream": True, "max_tokens": 1000, "ignore_eos": True}
        with self.send(path, body) as response:
            self.assertIn(response.status, {"cut": [400], "mistyped": [200, 400]}.get(kind, [200]), body)
            self.assertTrue(response.read(1 if kind in ["cancelled", "mistyped"] else None))

    def test_memory_stays_flat_over_2000_mixed_requests(self) -> None:
        self.serve("--context 128")
        resident = []
        with ThreadPoolExecutor(8) as clients:
            for first in range(0, 2000, 500):
                list(clients.map(self.mixed_request, range(first, first + 500)))
                until(lambda: self.get("/timings")["running"] == 0)
                status = Path(f"/proc/{self.server.pid}/status").read_text()
                resident.append(int(status.split("VmRSS:")[1].split()[0]))
        print(f"resident KiB after every 500 requests: {resident}", file=sys.stderr)
        # The first half fills the caches and the allocator's pools. The second may add 2 KiB for each request.
        self.assertLess(resident[3] - resident[1], 2000)
        self.assertNotIn("panicked", self.log.read_text())


class TerminalChat(unittest.TestCase):
    def test_ctrl_c_stops_the_answer_and_the_next_turn_reuses_the_last(self) -> None:
        command = [offload, "run", *MODEL, "--context", "100000", "--ignore-eos"]
        process, terminal = pty.fork()
        if process == 0:
            os.execve(offload, command, os.environ | {"TERM": "xterm"})
        self.addCleanup(os.close, terminal)

        def type_and_await(keys: str, pattern: str) -> None:
            os.write(terminal, keys.encode())
            shown = b""
            while not re.search(pattern.encode(), shown, re.DOTALL):
                self.assertTrue(select.select([terminal], [], [], PATIENCE_S)[0], shown)
                shown += os.read(terminal, 4096)

        # The editor turns bracketed paste on for each line, and off after it.
        ready, answering = r"\x1b\[\?2004h.*> ", r"\x1b\[\?2004l.{40}"
        type_and_await("", ready)
        # The second question is the first again, from the history.
        for question, report in [("Hi\r", r"prompt \d+ at"), ("\x1b[A\x1b[A\r", r"prompt \d+ \(\d+ cached\)")]:
            type_and_await(question, answering)
            type_and_await("\x03", ready)
            type_and_await("/report\r", f"{report}.*{ready}")
        os.write(terminal, b"\x04")
        self.assertEqual(os.waitpid(process, 0)[1], 0)


if __name__ == "__main__":
    offload = sys.argv.pop(1)
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
    unittest.main()

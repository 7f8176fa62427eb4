"""A mock OpenAI-compatible server on loopback, with fault injection."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def create_completion(text, finish_reason="stop"):
    """Return the (status, headers, body) of a chat completion whose content is `text`."""
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return 200, {}, json.dumps({"choices": [choice]})


def create_response(message, finish_reason="stop", **fields):
    """Return a response with any `message`, and top-level `fields` such as `model` or `usage`."""
    choice = {"message": {"role": "assistant"} | message, "finish_reason": finish_reason}
    return 200, {}, json.dumps({"choices": [choice]} | fields)


def create_error(status, message, **fields):
    """Return an error response. `fields` are added to its `error` object."""
    return status, {}, json.dumps({"error": {"message": message} | fields})


def create_rewrite(text):
    """Return the mock's default completion of `text`."""
    return f"Indeed {text}"


# How model families and servers wrap the final text.
TEXT_FORMATS = {
    "think": "<think>\nThe user wants 3 versions.\n</think>\n\n{}",
    "empty think": "<think>\n\n</think>\n\n{}",
    "opened by the template": "The user wants 3 versions.\n</think>\n{}",
    "only a closing tag": "</think>{}",
    "opened after the answer": "{}\n<think>",
    "closed after the answer": "<think>Plan.</think>{}</think>",
    "uppercase thinking": "<THINKING>Plan.</THINKING> {}",
    "two blocks": "<think>Plan.</think><reasoning>Check.</reasoning>{}",
    "answer tags": "<think>Plan.</think>\n<answer>\n{}\n</answer>",
    "magistral": "[THINK]Plan.[/THINK]{}",
    "kimi": "◁think▷Plan.◁/think▷{}",
    "seed": "<seed:think>Plan.</seed:think>{}<seed:eos>",
    "gemma": "<|channel>thought\nPlan.<channel|>{}<turn|>",
    "gpt-oss": "<|channel|>analysis<|message|>Plan.<|end|><|start|>assistant<|channel|>final"
    "<|message|>{}<|return|>",
    "gpt-oss without special tokens": "analysisWe need a plan.assistantfinal{}",
    "im_end": "{}<|im_end|>",
    "eos": "{} </s>",
    "a further turn": "{}<|eot_id|><|start_header_id|>user<|end_header_id|>Thanks",
}
# How providers structure a message.
MESSAGE_FORMATS = {
    "text parts": lambda text: {"content": [{"type": "text", "text": part} for part in text]},
    "thinking part": lambda text: {
        "content": [
            {"type": "thinking", "thinking": [{"type": "text", "text": "Plan."}]},
            {"type": "text", "text": text},
        ]
    },
    "reasoning field": lambda text: {"content": f"\n\n{text}", "reasoning_content": "Plan."},
}
# Responses whose token limit was spent on reasoning.
EXHAUSTED_RESPONSES = {
    "open block": create_completion("<think>The user wants", "length"),
    "truncated answer": create_completion("<think>Plan.</think>Indeed", "length"),
    "reasoning field": create_response({"content": None, "reasoning": "The user"}, "length"),
    "hidden reasoning": create_response({"content": ""}, "length"),
    "reasoning tokens": create_response(
        {"content": "In"}, "length", usage={"completion_tokens_details": {"reasoning_tokens": 95}}
    ),
    "error": create_error(
        400, "Could not finish the message because max_tokens or model output limit was reached."
    ),
}
# Responses that reject one prompt, each with the reason that its row must get.
ROW_REJECTIONS = {
    "azure": (create_error(400, "Filtered.", code="content_filter"), "content_filter"),
    "openrouter": (
        create_error(403, "Input was flagged.", metadata={"flagged_input": "temperature, seed"}),
        "content_filter",
    ),
    "openrouter under 200": (create_error(200, "Needs moderation.", code=403), "content_filter"),
    "refusal": (create_response({"content": None, "refusal": "I cannot."}), "content_filter"),
    "finish_reason": (create_completion("Indeed", "content_filter"), "content_filter"),
    "context window": (
        create_error(400, "max_tokens and the prompt exceed the maximum context length."),
        "prompt_too_long",
    ),
    "firewall": ((403, {}, "<html>Forbidden</html>"), "request_rejected"),
}


class MockEndpoint(ThreadingHTTPServer):
    """Records each request in `requests`, and responds with `create_rewrite` of its text.

    `fault(request_number, text)` may return a (status, headers, body) to send instead.
    `request_number` counts from 1. `check_body(body)` is called first, and may do the same based on
    the request's parameters.
    """

    request_queue_size = 128

    def __init__(self, fault=lambda request_number, text: None, check_body=lambda body: None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.fault, self.lock = fault, threading.Lock()
        self.check_body = check_body
        self.requests, self.active_count, self.max_active_count = [], 0, 0
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Ignore connections that break because a client timed out or was killed."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = body["messages"][-1]["content"].partition("\n")[2]
        with server.lock:
            request = {"text": text, "time": time.monotonic(), "key": self.headers["Authorization"]}
            server.requests.append(request | {"path": self.path, "body": body})
            request_number = len(server.requests)
            server.active_count += 1
            server.max_active_count = max(server.max_active_count, server.active_count)
        response = server.check_body(body) or server.fault(request_number, text)
        status, headers, response_body = response or create_completion(create_rewrite(text))
        with server.lock:
            server.active_count -= 1
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in ({"Content-Length": len(response_body.encode())} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(response_body.encode())

    def log_message(self, *_):
        pass

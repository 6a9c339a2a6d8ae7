"""Requests that are small to send, or look ordinary, but are much work. greedy.py keeps them open."""

import base64
import io
import json
import random
import struct
import threading
import time
import urllib.request
import zlib
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image
from workloads import guided

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
Requests = list[tuple[str, dict]]


def say(content: str | list, **fields: object) -> tuple[str, dict]:
    return CHAT, {"messages": [{"role": "user", "content": content}], **fields}


def show(image: bytes | str, detail: str = "auto", **fields: object) -> tuple[str, dict]:
    url = image if isinstance(image, str) else f"data:image/png;base64,{base64.b64encode(image).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": detail}}, {"type": "text", "text": "What?"}]
    return say(parts, **{"max_tokens": 8, "ignore_eos": True} | fields)


def picture(width: int, height: int, kind: str = "PNG", **options: object) -> bytes:
    """Of a new colour, so that no cache has it."""
    file = io.BytesIO()
    Image.new("RGB", (width, height), tuple(random.choices(range(256), k=3))).save(file, kind, **options)
    return file.getvalue()


def blank_png(width: int, height: int, rgba: bool = False) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, 8, 6 if rgba else 0, 0, 0, 0)
    pixels = zlib.compress(bytes((1 + width * (4 if rgba else 1)) * height))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def jpeg_with_scans(count: int) -> bytes:
    data = picture(8000, 8000, "JPEG", progressive=True)
    return data[:-2] + data[data.rindex(b"\xff\xda") : -2] * (count - data.count(b"\xff\xda")) + data[-2:]


def copies(file: bytes, count: int) -> Requests:
    """Each with other bytes after its end."""
    return [show(file + random.randbytes(8)) for _ in range(count)]


class _SlowHost(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if self.path == "/slow":
            time.sleep(12)
            return
        self.send_response(200)
        self.end_headers()
        self.wfile.write(picture(64, 64))

    def log_message(self, *_: object) -> None:
        pass


def start_image_host() -> str:
    """On loopback. It never answers for /slow, and gives a small picture for any other path."""
    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer(("127.0.0.1", 0), _SlowHost)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"127.0.0.1:{server.server_port}"


def on_a_stored_chain(url: str) -> Requests:
    """Tiny requests that each recall 30 MB."""
    previous = None
    for _ in range(2):
        turn = [{"role": "assistant", "content": "word " * 3_000_000}, {"role": "user", "content": "Go on."}]
        padded = [{"role": "user", "content": "Hi", "padding": turn}]
        body = {"input": padded, "max_output_tokens": 1, "previous_response_id": previous}
        request = urllib.request.Request(url + RESPONSES, json.dumps(body).encode(), {"x-api-key": "greedy"})
        with urllib.request.urlopen(request) as response:
            previous = json.load(response)["id"]
    return [(RESPONSES, {"input": "Go on.", "previous_response_id": previous}) for _ in range(100)]


def quoting(document: str) -> tuple[str, dict]:
    item = {"type": "string", "x-quote": True, "minLength": 20}
    return say(document, max_tokens=400, **guided({"type": "array", "items": item, "minItems": 50}))


def deep_confidence() -> tuple[str, dict]:
    schema: dict = {"type": "array", "items": {"type": "integer", "maximum": 9}, "minItems": 2000}
    for _ in range(10):
        schema = {"type": "object", "properties": {"-" * 2000: schema}, "required": ["-" * 2000]}
    return say("Count.", n=16, structured_outputs={"json": schema, "confidence": True, "show_schema": "never"})


def many_prompts(choices: int) -> tuple[str, dict]:
    guide = {"choice": [f"{random.getrandbits(64):x}" for _ in range(choices)]}
    return TEXT, {"prompt": ["a"] * 128, "max_tokens": 8, "structured_outputs": guide}


# Each takes the gateway's URL and the image host's.
TEXTS: dict[str, Callable[[str, str], Requests]] = {
    "stored-chain": lambda url, _: on_a_stored_chain(url),
    "metadata": lambda *_: [(RESPONSES, {"input": "Hi", "metadata": {"a": "x" * 15_000_000}})] * 20,
    "many-prompts": lambda *_: [many_prompts(1500) for _ in range(4)] + [many_prompts(90_000) for _ in range(4)],
    "quoting": lambda *_: [quoting("the a " * 3500 + f"number {index}") for index in range(40)],
    "confidence": lambda *_: [deep_confidence() for _ in range(4)],
}
IMAGES: dict[str, Callable[[str, str], Requests]] = {
    "thin-images": lambda *_: copies(blank_png(1, 67_000_000), 16) + copies(blank_png(1, 65_535), 16),
    "many-scans": lambda *_: copies(jpeg_with_scans(300), 16) + copies(jpeg_with_scans(64), 16),
    "large-images": lambda *_: copies(blank_png(8000, 8000, rgba=True), 32),
    "images-of-users": lambda *_: [show(picture(1500, 1500), user=f"user {index}") for index in range(32)],
    "slow-urls": lambda _, host: [show(f"http://{host}/slow") for _ in range(200)],
}

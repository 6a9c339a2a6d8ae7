"""Pictures, and requests that hold them."""

import base64
import io
import struct
import threading
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def plain(colour, size=(64, 64)):
    return Image.new("RGB", size, colour)


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def in_base64(image):
    """Of a picture, or of a file's bytes."""
    return base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def image_part(image, **fields):
    """A string is the URL."""
    url = image if isinstance(image, str) else f"data:image/png;base64,{in_base64(image)}"
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def parts(*content, **fields):
    """Texts and parts stay what they are, and anything else is an image."""
    texts = ({"type": "text", "text": each} if isinstance(each, str) else each for each in content)
    return [each if isinstance(each, dict) else image_part(each, **fields) for each in texts]


def asking(*content, **fields):
    return {"messages": [{"role": "user", "content": parts(*content, **fields)}]}


def blank_png(width, height):
    """A valid file, made without the memory that its pixels would take."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    packer, row = zlib.compressobj(), bytes(1 + -(-width // 8))
    pixels = b"".join(packer.compress(row) for _ in range(height)) + packer.flush()
    header = struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def jpeg_with_scans(count, size=(64, 64)):
    """A progressive file whose last scan is repeated, which decoders take with a warning."""
    data = file_of(plain("red", size), "JPEG", progressive=True)
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    return data[:-2] + last_scan * (count - data.count(b"\xff\xda")) + data[-2:]


def png_with_chunks(count):
    data, empty = blank_png(8, 8), b"\0\0\0\0tIMe" + struct.pack(">I", zlib.crc32(b"tIMe"))
    return data[:33] + empty * count + data[33:]


def bad_files():
    """By the words of their refusals."""
    return {
        "is a JPEG file that is cut off": file_of(noise(200, 200), "JPEG")[:5000],
        "is not a PNG, JPEG, WebP or GIF image": b"%PDF-1.7 no picture",
        "has too many pixels; the limit is 67,108,864 pixels": blank_png(40_000, 40_000),
    }


@contextmanager
def serving(answer):
    """A web server on loopback, whose `host` is HOST:PORT and whose `paths` are those asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            status, headers, pieces = answer(self.path)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            with suppress(ConnectionError):
                for piece in pieces:
                    self.wfile.write(piece)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.host, server.paths = f"127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()

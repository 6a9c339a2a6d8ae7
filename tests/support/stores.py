"""A real Redis server."""

import signal
import subprocess
from contextlib import contextmanager, suppress

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from bulkhead.launch.preflight import free_ports
from support import eventually

PASSWORD = "pass/phrase"


class RedisServer:
    """It keeps its data in `folder` when it is stopped."""

    def __init__(self, folder):
        self._folder = folder
        (self.port,) = free_ports(1)
        self.url = f"valkey://:{PASSWORD.replace('/', '%2F')}@127.0.0.1:{self.port}/0"
        self.client = redis.Redis("127.0.0.1", self.port, password=PASSWORD, retry=Retry(NoBackoff(), 0))

    def __enter__(self):
        self._start()
        return self

    def __exit__(self, *error):
        self._stop()

    @contextmanager
    def stopped(self):
        self._stop()
        try:
            yield
        finally:
            self._start()

    @contextmanager
    def hung(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    @contextmanager
    def full(self):
        self.client.config_set("maxmemory", 1)
        try:
            yield
        finally:
            self.client.config_set("maxmemory", 0)

    def age(self, seconds):
        """As if that much time had passed."""
        for name in set(self.client.scan_iter()):
            left = self.client.ttl(name)
            assert left > 0, f"{name} never expires"
            self.client.expire(name, left - seconds)

    def _start(self):
        flags = ["--bind", "127.0.0.1", "--port", str(self.port), "--requirepass", PASSWORD, "--save", "3600 1"]
        self._process = subprocess.Popen(["redis-server", *flags], cwd=self._folder, stdout=subprocess.DEVNULL)
        eventually(self._answers)

    def _answers(self):
        with suppress(redis.ConnectionError):
            return self.client.ping()
        return False

    def _stop(self):
        self.client.close()
        self._process.terminate()
        self._process.wait(30)

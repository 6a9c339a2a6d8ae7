"""Guide compilers for the helper processes of a test's engine."""

import os
import signal
import time


class NoGuides:
    """Spares a test that uses no guide the seconds that importing xgrammar takes."""

    def __init__(self, vocabulary):
        self.tokens = None


class Faulty:
    """The real compiler, except for a schema whose title is "STAGE FAULT", such as "rollback crash".

    More words after those make it another guide with the same fault.
    """

    def __init__(self, vocabulary):
        from bulkhead.guides.compiler import Compiler

        self._compiler = Compiler(vocabulary)
        self.tokens = self._compiler.tokens

    def prepare(self, guide):
        return _Sabotaged(self._compiler, guide).prepare(guide)

    def compile(self, plan):
        return _Sabotaged(self._compiler, plan.guide).compile(plan)


class _Sabotaged:
    def __init__(self, target, guide):
        self._target, self._guide, self._calls = target, guide, 0

    def __getattr__(self, stage):
        if not callable(attribute := getattr(self._target, stage)):
            return attribute

        def call(*arguments):
            result = attribute(*arguments)
            fault = self._guide.source.partition(f'"title": "{stage} ')[2].partition('"')[0]
            self._calls += bool(fault)
            # A matcher's faults come once the answer is under way.
            if fault and (stage in ("prepare", "compile", "validate") or self._calls > 1):
                return _strike(fault, arguments, result)
            return _Sabotaged(result, self._guide) if stage in ("compile", "matcher") else result

        return call


def _strike(title, arguments, result):
    fault, _, detail = title.partition(" ")
    if fault == "crash-once" and not os.path.exists(detail):
        open(detail, "w").close()
        fault = "crash"
    if fault == "raise":
        raise RuntimeError("injected")
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if fault == "hang":
        time.sleep(600)
    if fault == "hog":
        bytearray(8 << 30)
    if fault in ("spin", "slow"):
        until = time.process_time() + (600 if fault == "spin" else 0.1)
        while time.process_time() < until:
            pass
    if fault == "empty":
        arguments[0][:] = 0
    return False if fault == "refuse" else result

"""A request's own template may be slow, greedy or broken, and only that request may suffer."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from bulkhead_render import TemplateError
from render.material import chat, family, renderer_for, trl_template
from support import eventually

ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.fixture(scope="module")
def renderer():
    renderer = renderer_for("unused", trust_request_chat_template=True)
    yield renderer
    renderer.close()


def running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_real_template_renders_as_it_does_in_the_process(renderer):
    assert renderer.render(chat(chat_template=trl_template("qwen3"))) == family("qwen3").render(chat())


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for m in messages %}", "endfor"),
        ("{{ messages[0].content + 1 }}", "TypeError"),
        ("{{ raise_exception('two\\nlines') }}", "two lines"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{% set n = namespace(__html__=1) %}", "underscore"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{ messages[0].content * 10**9 }}", "memory limit"),
        ("{% for a in range(9999) %}{{ messages[0].content * 999 }}{% endfor %}", "output limit"),
        ("{# nothing #}", "empty prompt"),
    ],
)
def test_a_failure_is_the_requests_own(renderer, template, cause):
    with pytest.raises(TemplateError, match=f"^Chat template error: .*{cause}"):
        renderer.render(chat(chat_template=template))
    assert renderer.render(chat(chat_template="fine")).text == "fine"


def test_slow_templates_are_stopped_while_quick_ones_pass(renderer):
    with ThreadPoolExecutor() as pool:
        # The second is computed while the template compiles, in one native call.
        slow = [pool.submit(renderer.render, chat(chat_template=source)) for source in (ENDLESS, "{{ 9 ** (9**9) }}")]
        passed = 0
        while not all(future.done() for future in slow):
            passed += renderer.render(chat(chat_template="fine")).text == "fine"
            time.sleep(0.05)
    assert passed > 2
    for future in slow:
        with pytest.raises(TemplateError, match="time limit of 2 s"):
            future.result()


def test_helpers_are_replaced_outlive_their_thread_and_end_on_close():
    renderer = renderer_for("unused", trust_request_chat_template=True)
    before = set(psutil.Process().children())

    def helper():
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(renderer.render, chat(chat_template="fine")).result().text == "fine"
        [child] = set(psutil.Process().children()) - before
        return child

    first = helper()
    assert helper() == first
    first.kill()
    os.waitid(os.P_PID, first.pid, os.WEXITED | os.WNOWAIT)  # a zombie's other threads may still be ending
    second = helper()
    renderer.close()
    eventually(lambda: not running(second))


def test_a_busy_helper_dies_with_its_parent():
    script = (
        "from bulkhead_render.templates.sandbox import _Helper\n"
        f"_Helper().ask({{'source': {ENDLESS!r}, 'variables': {{}}, 'cpu_seconds': 60}}, 60)"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        try:
            [helper] = eventually(psutil.Process(parent.pid).children)
            eventually(lambda: helper.cpu_times().user > 0.5)
        finally:
            parent.kill()
    eventually(lambda: not running(helper))

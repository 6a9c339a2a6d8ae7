"""The review page in Chromium, opened as a file."""

import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

from bulkhead.cli import main
from bulkhead.extraction.labels import LabelFile
from bulkhead.extraction.schemas import Shape, inferred_schema

pytestmark = pytest.mark.slow

HOSTILE = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'><!-- $data"
TEXT = f"😀 {HOSTILE}\nAcme & Co, 22/04/2017\ntea 2\nTotal 8.50"
RECORD = {"shop": HOSTILE, "day": "2017-04-22", "total": 2, "id": 10**20 + 1, "lines": [{"item": "tea", "n": 2}]}
FIELDS = {"/shop": HOSTILE, "/day": "22/04/2017", "/total": "2\n", "/id": "", "/lines/0/item": "tea", "/lines/0/n": ""}
CONFIDENCES = [0.6, 0.4, 0.2, 0.9, 0.95, 0.99]


@pytest.fixture(scope="module")
def browser():
    assert shutil.which("chromium"), "this test needs Chromium: apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, tmp_path):
    fields = {}
    for (pointer, text), confidence in zip(FIELDS.items(), CONFIDENCES, strict=True):
        span = {"start": TEXT.index(text), "end": TEXT.index(text) + len(text.strip())} if text else None
        fields[pointer] = {"confidence": confidence, "span": span, "page": None}
    result = {"source": f"{HOSTILE}.html", "record": RECORD, "fields": fields, "text": TEXT}
    (tmp_path / "out.jsonl").write_text(json.dumps(result))
    assert main(["review", str(tmp_path / "out.jsonl")]) == 0
    with browser.new_context(offline=True) as context:
        page, troubles = context.new_page(), []
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("console", lambda message: troubles.append(message.text))
        page.on("request", lambda request: request.url.endswith(".review.html") or troubles.append(request.url))
        page.goto((tmp_path / "out.review.html").as_uri())
        count_of(page)
        yield page
        assert troubles == [] and page.evaluate("window.ran") is None


def count_of(page):
    """It waits until the page is drawn."""
    return page.text_content("#count:not(:empty)")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def correct(page, text):
    page.keyboard.type(text)
    press(page, "Enter")


def saved_label(page, tmp_path):
    with page.expect_download() as download:
        press(page, "s")
    download.value.save_as(path := tmp_path / download.value.suggested_filename)
    assert path.name == "out.labels.jsonl"
    return LabelFile(path, Shape.of(inferred_schema([RECORD])), None).labels[0]


def test_the_least_certain_come_first_with_their_spans_and_markup_stays_text(page):
    assert page.text_content("#text") == TEXT and page.text_content("#source") == f"{HOSTILE}.html"
    seen = []
    for _ in range(3):
        seen.append((page.text_content("#record .current .name"), page.text_content("mark.current")))
        press(page, "ArrowDown")
    assert seen == [("total", "2"), ("day", "22/04/2017"), ("shop", HOSTILE)]


def test_corrections_outlast_a_reload_and_are_saved_as_labels(page, tmp_path):
    press(page, "e")
    correct(page, "eight")
    assert "Write a number" in page.text_content(".fault")
    correct(page, "8,50")
    press(page, "Enter", "e")
    correct(page, 'Acme "&" Co')
    page.reload()
    assert count_of(page) == "3 of 6 values checked"
    label = saved_label(page, tmp_path)
    assert (label.text, label.record) == (TEXT, RECORD | {"total": 8.5, "shop": 'Acme "&" Co'})
    assert label.unchecked == {"/id", "/lines"}


def test_items_are_added_and_removed_and_a_step_is_undone(page, tmp_path):
    press(page, "n", "u", "ArrowRight", "ArrowRight", "x", "+")
    correct(page, "jam")
    press(page, "e")
    correct(page, "3")
    press(page, "a")
    label = saved_label(page, tmp_path)
    assert label.record == RECORD | {"lines": [{"item": "jam", "n": 3}]} and not label.unchecked


def test_a_removal_alone_is_saved_and_a_cancelled_item_is_not(page, tmp_path):
    press(page, "ArrowRight", "ArrowRight", "+")
    correct(page, "jam")
    press(page, "ArrowLeft", "ArrowLeft", "+", "Escape", "ArrowRight", "ArrowRight", "x")
    label = saved_label(page, tmp_path)
    assert label.record == RECORD and label.unchecked == {
        "/shop",
        "/day",
        "/total",
        "/id",
        "/lines/0/item",
        "/lines/0/n",
    }


@pytest.mark.slow
def test_no_opening_of_the_file_loses_its_work(browser, page):
    """Storage that is read too early is lost in about one opening of ten."""
    for _ in range(40):
        with browser.new_page() as opened:
            opened.goto(page.url)
            assert count_of(opened) == "0 of 6 values checked"
            press(opened, "Enter")
            opened.reload()
            assert count_of(opened) == "1 of 6 values checked"

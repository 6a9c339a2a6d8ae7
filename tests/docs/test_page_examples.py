import re
from contextlib import closing

import pytest

from support.pages import ROOT, Reader, blocks_of

pytestmark = pytest.mark.slow

# With what each must print besides its `text` blocks.
PAGES = {
    "README.md": [r'ada +ok +\{"name": "Ada Lovelace", "age": 36\}', "bad-schema +error +Guided decoding error"],
    "docs/how-to/call-tools.md": ["12 tents"],
    "docs/how-to/troubleshoot.md": ["prefill;dur=", "bulkhead:waiting_sequences", '"num_input_tokens"'],
    "docs/how-to/extract-records.md": ["Documents on the page: 4", r"/customer +4 of 4", r"/issued +4 of 4"],
    "docs/how-to/build-an-ensemble.md": [],
    "docs/how-to/choose-a-model.md": [r"8 at once: \d+ tokens/s"],
    "docs/how-to/read-an-image.md": [],
    "docs/how-to/train-an-adapter.md": ["Saved"],
    "docs/tasks.md": [],
    "docs/how-to/several-teams.md": ['"finish_reason"'],
}


# The first three share a server. A schema may be moved to low priority, so these run with no other test beside them.
SERIAL = list(PAGES)[:4]


@pytest.fixture(scope="module")
def reader():
    with closing(Reader()) as reader:
        yield reader


def test_no_page_is_left_out():
    assert {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/how-to/[a-z]*.md")} <= PAGES.keys()


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=pytest.mark.serial if page in SERIAL else ()) for page in PAGES]
)
def test_a_page_works_as_written(page, reader, tmp_path):
    (tmp_path / "client_examples").symlink_to(ROOT / "client_examples")
    output = reader.follow(blocks_of(ROOT / page), tmp_path)
    assert [pattern for pattern in PAGES[page] if not re.search(pattern, output)] == [], output

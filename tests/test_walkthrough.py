"""The jobs, the plan and the code in docs/walkthrough.md are what its script prints."""

import contextlib
import io

from manual import PAGES, blocks, examples
from rank_pool import RankPool


def printed_by(code):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, {"__name__": "__main__"})
    return printed.getvalue()


def test_the_walkthrough_quotes_the_compiler():
    page = PAGES["walkthrough.md"]
    (script,) = examples(page)
    with contextlib.closing(RankPool(script.ranks)) as fresh_ranks:
        printed = fresh_ranks(printed_by, script.code)[0]
    printed = "\n".join(line.strip() for line in printed.splitlines())
    quotes = [text for language, _, text in blocks(page) if language == "text"]
    assert len(quotes) == 7
    position = 0
    for quote in quotes:
        quote = "\n".join(line.strip() for line in quote.splitlines())
        assert quote in printed[position:]
        position = printed.index(quote, position)

"""Masks by phase, with tags of one token and of many. Python's `re` on the whole text is the reference."""

import asyncio
import random
import re

import numpy as np
import pytest

from latentserve import SamplingParams
from latentserve.runtime.chat.form import AnswerForm
from latentserve.runtime.chat.markers import KIMI, Tags
from latentserve.runtime.tokenizer.grammars import Grammars, grammar_source
from latentserve.runtime.tokenizer.guide import Guide, Rules
from latentserve.runtime.tokenizer.text import TextCodec
from latentserve.runtime.tokenizer.vocabulary import Vocabulary, allows
from tests.text import vocabularies

TAGS = Tags("<think>", "</think>")
SECTION = KIMI.section.open
STRADDLING = ["</thi", "nk>x", ">7", "nk>\n", "\n\n", "begin|>x"]


class Model:
    def __init__(self, folder, whole_tags):
        tokenizer = vocabularies.byte_level()
        tokenizer.add_tokens([*STRADDLING, *([TAGS.close, SECTION] if whole_tags else [])])
        self.codec = TextCodec(vocabularies.write_checkpoint(folder, tokenizer), print)
        self.vocabulary = Vocabulary(self.codec, 500)
        self.grammars = Grammars(self.vocabulary)

    def write(self, choose, form, **fields):
        """`choose` picks from a mask. Returns the tokens before the EOS."""
        params = SamplingParams(**fields)
        source = grammar_source(params)
        guide = Guide(Rules(params, form, source and asyncio.run(self.grammars.of(source)), self.vocabulary))
        mask, tokens = guide.mask(), []
        while (token := choose(mask)) not in self.codec.eos_ids:
            assert allows(mask, token), (self.codec.decode(tokens), self.codec.decode([token]))
            tokens.append(token)
            guide.advance(token)
            if guide.unmatched:
                assert guide.matcher.consume_tokens(guide.unmatched)
                mask = guide.mask(np.frombuffer(guide.matcher.compute_bitmask(), np.uint8)[: len(mask)])
            else:
                mask = guide.mask()
        assert allows(mask, token)
        return tokens

    def dictate(self, text, form, **fields):
        script = iter([*self.codec.encode(text, False), 1])
        self.write(lambda _: next(script), form, **fields)


@pytest.fixture(scope="module", params=[True, False], ids=["whole tags", "tags in pieces"])
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"), request.param)


@pytest.mark.parametrize("opened", [True, False])
def test_any_walk_thinks_freely_and_then_fits(model, opened):
    """The walk is drawn to the pieces of the tags, and to tokens that run past their end."""
    rng, thoughts = random.Random(0), []
    liked = [token for text in (*TAGS, *STRADDLING, "7") for token in model.codec.encode(text, False)]

    def choose(mask):
        allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()
        return rng.choice((rng.random() < 0.8 and [token for token in liked if token in allowed]) or allowed)

    for _ in range(150):
        form = AnswerForm(thinking=TAGS, opened=opened)
        tokens = model.write(choose, form, regex="[0-9]{2}!", thinking_token_budget=rng.randrange(30))
        text = "<think>" * opened + b"".join(map(model.vocabulary.text_of, tokens)).decode(errors="replace")
        found = re.fullmatch(r"(?s)(?:<think>((?:(?!</think>).)*)</think>\s*)?[0-9]{2}!", text)
        assert found, text
        thoughts.append(found[1])
    assert sum(map(bool, thoughts)) > 20 and (None in thoughts) != opened


def test_the_budget_counts_the_tokens_between_the_tags(model):
    [letter] = model.codec.encode("a", False)

    def choose(mask):
        return (
            next((token for token in (letter, 1) if allows(mask, token)), None)
            or np.unpackbits(mask, bitorder="little").argmax()
        )

    for budget in (0, 1, 5):
        tokens = model.write(choose, AnswerForm(thinking=TAGS, opened=True), regex="a", thinking_token_budget=budget)
        assert model.codec.decode(tokens) == "a" * budget + "</think>a"


def test_natural_answers_are_allowed(model):
    optional, opened = AnswerForm(thinking=TAGS), AnswerForm(thinking=TAGS, opened=True, calls=KIMI.name)
    model.dictate('<think>\n{no JSON}\n</think>\n\n{"a": 1}', optional, json_schema={"type": "object"})
    model.dictate('{"a": 1}', optional, json_schema={"type": "object"})
    model.dictate("\n<think>b</think>a", optional, regex=r"\s*<think>b|a")  # the grammar starts anew
    model.dictate(f"So. {SECTION}a", opened, regex=re.escape(SECTION) + "a")  # Kimi leaves its thinking open
    for text in (f"So. {SECTION}", "So."):  # neither a call nor the end may take the place of the answer
        with pytest.raises(AssertionError):
            model.dictate(text, opened, regex="a")

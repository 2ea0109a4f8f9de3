"""Stop strings, against a search in the one-shot decode."""

import random
from array import array

import pytest

from latentserve import SamplingParams
from latentserve.runtime.messages import Progress
from latentserve.runtime.tokenizer.detokenizer import detokenizer_factory
from latentserve.runtime.tokenizer.sample import Reading, Sample
from latentserve.runtime.tokenizer.stops import StopSet, StopStrings

from .vocabularies import byte_fallback, byte_level

kinds = pytest.mark.parametrize("build", [byte_level, byte_fallback])


def deltas(tokenizer, ids, stops, per_step=1, **params):
    reading = Reading(
        params=SamplingParams(**params), new_detokenizer=detokenizer_factory(tokenizer), stops=StopSet(stops)
    )
    sample = Sample(reading, 0)
    for start in range(0, len(ids), per_step):
        tokens = ids[start : start + per_step]
        finish_reason = "length" if start + per_step >= len(ids) else None
        sample.add(Progress(0, array("i", tokens).tobytes(), [0.0] * len(tokens), 0, finish_reason))
        yield (delta := sample.take_delta())
        if delta.finish_reason:
            return


def outcome(*arguments, **params):
    parts = list(deltas(*arguments, **params))
    return "".join(part.text for part in parts), sum(len(part.token_ids) for part in parts), parts[-1].finish_reason


def expected(tokenizer, ids, stops):
    for count in range(1, len(ids) + 1):
        text = tokenizer.decode(ids[:count])
        for end in range(len(text) + 1):
            if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
                return text[: end - max(lengths)], count, "stop"
    return text, len(ids), "length"


def test_only_a_possible_stop_is_held_back():
    stops = StopStrings(StopSet(["END", "\n\n"]))
    assert [stops.push(text) for text in ("an E", "N", "E", "x\n", "y EN")] == ["an ", "", "EN", "Ex", "\ny "]
    assert (stops.hit, stops.flush()) == (None, "EN")


@kinds
def test_random_stops_over_random_text(build):
    tokenizer, rng, reasons = build(), random.Random(0), []
    words = range(259, 267)  # WORDS up to é
    phrases = [[token] for token in words] + [tokenizer.encode(text).ids for text in ("\n", "語")]
    phrases += [tokenizer.encode("\n").ids[-1:], tokenizer.encode("語").ids[-3:]]
    for _ in range(1500):
        ids = [token for phrase in rng.choices(phrases, k=rng.randint(1, 12)) for token in phrase]
        stops = ["".join(rng.choices("ab \n語", k=rng.randint(1, 4))) for _ in range(rng.randint(1, 3))]
        result = outcome(tokenizer, ids, stops, per_step=rng.randint(1, 3))
        assert result == expected(tokenizer, ids, stops), (ids, stops)
        reasons.append(result[2])
    assert min(reasons.count("stop"), reasons.count("length")) > 300


@kinds
def test_min_tokens_passes_over_earlier_stops(build):
    tokenizer = build()
    ids = [tokenizer.token_to_id(letter) for letter in "abababab"]
    assert outcome(tokenizer, ids, ["b"], min_tokens=2) == ("a", 2, "stop")
    assert outcome(tokenizer, ids, ["b"], min_tokens=3) == ("aba", 4, "stop")

"""`generate --input --output`."""

import fcntl
import json
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from latentserve import EngineError, RequestError, SamplingParams
from latentserve.demo import in_words
from latentserve.launch.tools.batch.prompts import read_jobs
from tests.serving.harness import ANSWER, COMMAND, DEADLINE, PROMPT, is_idle, start_engine, wait_for

from .harness import error_of, latentserve, run_here, write_lines

SHORT = "--max-tokens", 40


def results_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def generate(engine, tmp_path):
    """Runs in.jsonl to out.jsonl, and gives the prompt tokens that the server got."""

    def run(*flags):
        before = engine.stats().prompt_tokens
        files = "--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"
        run_here("generate", engine.endpoint, *files, *SHORT, *flags)
        return engine.stats().prompt_tokens - before

    return run


def test_every_kind_of_line_and_the_rest_go_on_after_bad_ones(engine, tmp_path):
    lines = [
        json.dumps(PROMPT),
        '{"prompt": "5",',
        json.dumps({"id": "x", "messages": [{"role": "user", "content": "7"}], "answer": "seven"}),
        "",
        json.dumps({"prompt": "5", "top_p": 3}),
        json.dumps({"prompt": PROMPT, "max_tokens": 2, "n": 2, "logprobs": 0}),
        json.dumps({"question": "5"}),
        json.dumps({"prompt": "5", "max_tokens": "many"}),
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    result = latentserve("generate", engine.endpoint, "--input=in.jsonl", "--output=out.jsonl", *SHORT, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    for said in ("line 2: ", "line 5: top_p", 'line 7: needs one of "prompt"', "at `max_tokens`", "answers: answer"):
        assert said in result.stderr
    assert result.stderr.splitlines()[-1].startswith("latentserve: error: 4 of 7 lines have no result")
    plain, chat, two = results_in(tmp_path / "out.jsonl")
    assert (plain["line"], plain["text"], plain["finish_reason"]) == (1, ANSWER, "stop")
    assert (chat["line"], chat["id"], chat["text"], chat["extra"]) == (3, "x", "seven", {"answer": "seven"})
    assert [(sample["text"], len(sample["logprobs"])) for sample in two["samples"]] == [("one thousand", 2)] * 2


def test_from_standard_input_to_standard_output(engine):
    result = latentserve("generate", engine.endpoint, "--input", "-", *SHORT, stdin='"5"\n"6"\n')
    assert (result.returncode, result.stderr) == (0, "")
    assert {(each["line"], each["text"]) for each in map(json.loads, result.stdout.splitlines())} == {
        (1, "five"),
        (2, "six"),
    }


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.full)])
def test_an_interrupted_run_keeps_its_results_and_the_next_does_the_rest(engine, tmp_path, generate, stop):
    slow = {"prompt": "9", "max_tokens": 2000, "ignore_eos": True}
    source, output = write_lines(tmp_path / "in.jsonl", [slow, "1", "2", "1"]), tmp_path / "out.jsonl"
    command = [*COMMAND, "generate", engine.endpoint, "--input", source, "--output", output, "--max-tokens", "40"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        wait_for(lambda: output.exists() and output.read_text().count("\n") == 3)
        run.send_signal(stop)
        said = run.communicate(timeout=DEADLINE)[1]
    if stop != signal.SIGKILL:
        assert run.returncode == 128 + stop
        assert re.fullmatch(rf"wrote 3 results .* does the rest\nlatentserve: stopped by {stop.name}\n", said)
    wait_for(lambda: is_idle(engine.stats()))
    assert len(results_in(output)) == 3
    write_lines(source, ["9", "1", "2", "1"])
    assert generate() == results_in(output)[0]["prompt_tokens"]
    assert [result["text"] for result in results_in(output)] == ["nine", "one", "two", "one"]


def test_a_run_resumes_from_a_file_cut_anywhere_and_follows_moved_lines(tmp_path, generate):
    write_lines(tmp_path / "in.jsonl", ["1", "2", "2"])
    output, each = tmp_path / "out.jsonl", generate() // 3
    whole = output.read_bytes()
    first = whole.index(b"\n")
    for size, left in (
        (0, 3),
        (3, 3),
        (first - 1, 3),
        (first, 2),
        (first + 1, 2),
        (len(whole) - 9, 1),
        (len(whole), 0),
    ):
        output.write_bytes(whole[:size])
        assert generate() == left * each and output.read_bytes() == whole
    output.write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n\r\n"))
    write_lines(tmp_path / "in.jsonl", ["2", "3", "1", "2"])
    assert generate() == each
    assert [(result["line"], result["text"]) for result in results_in(output)] == [
        *enumerate(map(in_words, (2, 3, 1, 2)), 1)
    ]


def test_a_file_that_is_not_this_runs_is_left_alone(tmp_path, generate):
    source, output = write_lines(tmp_path / "in.jsonl", ["1"]), tmp_path / "out.jsonl"
    generate()
    result = output.read_text()
    for content, flags, reason in (
        (result, ["--temperature", 1], "for sampling flags that this run does not have"),
        (result.replace('"demo"', '"other"'), [], "is from other, not demo"),
        (source.read_text(), [], "line 1 of .* is not a result"),
        ("my notes", [], "is not a result"),
        ('{"line": 1, "prompt": "1"}', [], "is not a result"),
    ):
        output.write_text(content)
        with pytest.raises(EngineError, match=reason):
            generate(*flags)
        assert output.read_text() == content
    with output.open() as held, pytest.raises(EngineError, match="another run is writing"):
        fcntl.flock(held, fcntl.LOCK_EX)
        generate()
    with pytest.raises(EngineError, match=r"cannot write .*No such file"):
        generate("--output", tmp_path / "absent" / "out.jsonl")
    with pytest.raises(EngineError, match="No space left"):
        generate("--output", "/dev/full")


SAVED = '"caf\u00e9 \u2028 1"\n{"prompt": [1, 2], "seed": 3}\n'


@pytest.mark.parametrize(
    "content",
    [
        SAVED.encode("utf-8-sig"),
        SAVED.replace("3}", '3.0, "top_k": NaN, "messages": null}').encode(),
        SAVED.replace("\n", "\r\n").encode("utf-16"),
        SAVED.replace("\n", "\r").rstrip().encode(),
        SAVED.replace("\n", " \n\t\n\ufeff").encode(),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    (tmp_path / "in.jsonl").write_bytes(content)
    jobs, problems = read_jobs(str(tmp_path / "in.jsonl"), SamplingParams(top_k=5))
    wanted = [("caf\u00e9 \u2028 1", SamplingParams(top_k=5)), ([1, 2], SamplingParams(top_k=5, seed=3))]
    assert [(job.prompt, job.params) for job in jobs] == wanted and not problems


def test_files_that_would_be_misread(tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_bytes('"1"\n"caf\u00e9"\n'.encode("cp1252"))
    assert read_jobs(str(path), SamplingParams())[1] == {2: "is not UTF-8 text; save the file as UTF-8"}
    path.write_text('"1"\n"\\ud800"\n')
    assert list(read_jobs(str(path), SamplingParams())[1]) == [2]
    for content, reason in ((json.dumps(["1", "2"], indent=1), "one JSON document"), ("\n\n", "has no prompts")):
        path.write_text(content)
        with pytest.raises(RequestError, match=reason):
            read_jobs(str(path), SamplingParams())


@pytest.mark.parametrize("flags", [["1", "--input", "in.jsonl"], ["--output", "out.jsonl"]])
def test_wrong_usage(flags):
    assert "--input" in error_of(latentserve("generate", "demo", *flags), status=2)


@pytest.mark.full
def test_a_full_queue_only_slows_a_batch_down(tmp_path):
    source, output = write_lines(tmp_path / "in.jsonl", map(str, range(30))), tmp_path / "out.jsonl"
    with start_engine(max_queue=2) as engine:
        run_here("generate", engine.endpoint, "--input", source, "--output", output, *SHORT)
    assert [result["text"] for result in results_in(output)] == [in_words(number) for number in range(30)]


@pytest.mark.full
def test_with_its_own_engine_which_a_finished_batch_does_not_start(tmp_path):
    flags = (
        "demo",
        "--device",
        "cpu",
        "--input",
        write_lines(tmp_path / "in.jsonl", [PROMPT]),
        "--output",
        tmp_path / "out",
    )
    first, second = latentserve("generate", *flags), latentserve("generate", *flags)
    assert first.returncode == second.returncode == 0 and results_in(tmp_path / "out")[0]["text"] == ANSWER
    assert "ready at" in first.stderr and second.stderr == "1 of 1 prompts are done already\n"


def test_a_file_that_version_0_1_0_wrote_resumes_whole(tmp_path, generate, capsys):
    """It ran `generate demo --max-tokens 40` on these requests."""
    released = Path(__file__).with_name("released")
    shutil.copy(released / "requests.jsonl", tmp_path / "in.jsonl")
    whole = (released / "results.jsonl").read_bytes()
    output = tmp_path / "out.jsonl"
    output.write_bytes(whole)
    assert generate() == 0 and output.read_bytes() == whole
    assert "ignored these fields: best_of, max_completion_tokens, priority" in capsys.readouterr().err
    output.write_bytes(whole[:-20])
    assert generate() == results_in(output)[-1]["prompt_tokens"] and output.read_bytes() == whole


def test_a_chats_fields_are_data_beside_a_prompt(tmp_path, generate):
    columns = {"documents": [{"text": "a"}], "tools": [], "reasoning_effort": "high"}
    write_lines(tmp_path / "in.jsonl", [{"prompt": PROMPT} | columns])
    generate()
    assert [(result["text"], result["extra"]) for result in results_in(tmp_path / "out.jsonl")] == [(ANSWER, columns)]


def test_lines_in_openais_form_take_typed_flags_and_bad_ones_are_named(tmp_path, engine):
    chat = {"method": "POST", "url": "/v1/chat/completions"}
    body = {"messages": [{"role": "user", "content": PROMPT}], "temperature": 0}
    lines = [
        chat | {"custom_id": "a", "body": body | {"stream": True}},
        chat | {"custom_id": "b", "body": body | {"max_completion_tokens": 5000}},
        chat | {"custom_id": "c", "body": body | {"colour": "red"}},
        chat | {"custom_id": "d", "body": body, "url": "/v1/embeddings"},
        {"custom_id": "e", "body": body},
        {"prompt": ["1", "2"]},
    ]
    write_lines(tmp_path / "in.jsonl", lines)
    run = latentserve("generate", engine.endpoint, "--input=in.jsonl", "--max-tokens=2", cwd=tmp_path)
    [result] = map(json.loads, run.stdout.splitlines())
    assert result["response"]["body"]["choices"][0]["message"]["content"] == "one thousand"
    for said in ("2: max_completion_tokens: ", "3: colour: ", "4: url: ", "5: Object missing", "6: prompt: give each"):
        assert f"line {said}" in run.stderr


def test_numbers_as_tables_write_them_and_a_bias(tmp_path, generate):
    body = {"messages": [{"role": "user", "content": PROMPT}], "max_completion_tokens": 2.0, "priority": "1"}
    body |= {"temperature": 0, "logit_bias": {"7": -1}}
    write_lines(tmp_path / "in.jsonl", [body, {"url": "/chat/completions", "body": body}])
    generate()
    plain, other = results_in(tmp_path / "out.jsonl")
    assert plain["text"] == other["response"]["body"]["choices"][0]["message"]["content"] == "one thousand"
    assert "extra" not in plain

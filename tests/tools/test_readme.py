"""The manual's snippets work, and its links lead somewhere."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

from latentserve.launch.cli.arguments import parse
from latentserve.launch.cli.flags import engine_options
from latentserve.launch.cli.peer_flags import RENAMED
from latentserve.launch.options import Options
from latentserve.models.families import registry
from latentserve.parallel.layout import Layout
from tests.models.test_published import build
from tests.serving.harness import run

ROOT = Path(__file__).parents[2]


def snippets(language, page="README.md"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def test_the_python_snippet_prints_what_its_comments_say():
    [code] = snippets("python")
    assert run(sys.executable, "-c", code).stdout.splitlines() == re.findall(r"  # (.*)", code)


def test_the_commands_have_valid_flags():
    """Their models are too large to run here."""
    lines = [shlex.split(line, comments=True) for block in snippets("sh") for line in block.splitlines()]
    commands = [parse(words[words.index("latentserve") + 1 :]) for words in lines if "latentserve" in words]
    assert len(commands) >= 5 and any([engine_options(args) for args in commands])


def test_the_page_on_migrating_has_every_alias_and_its_commands_agree():
    page = "docs/migrating.md"
    assert all(f"`{flag}`" in (ROOT / page).read_text() for flag in RENAMED)
    *others, ours = (parse(line.split()[1:]) for line in snippets("sh", page)[0].splitlines())
    for theirs in others:
        assert theirs.model == ours.model and Options(**engine_options(theirs)) == Options(**engine_options(ours))


def test_the_config_file_in_the_manual_is_read(tmp_path):
    (tmp_path / "a.yaml").write_text(*snippets("yaml", "docs/usage.md"))
    assert engine_options(parse(["serve", "--config", str(tmp_path / "a.yaml")]))["max_model_len"] == 65536


def test_the_example_of_a_new_family_asks_for_the_tensors_that_transformers_has(tmp_path, monkeypatch):
    [code], module = snippets("python", "docs/new-family.md"), {"__name__": "latentserve.models.families.qwen2"}
    exec(code, module)
    monkeypatch.setattr(registry, "FAMILIES", [("Qwen2ForCausalLM", "qwen2", module["QWEN2"])])
    config = Qwen2Config(num_hidden_layers=2)
    with torch.device("meta"):
        theirs = {name: tensor.shape for name, tensor in Qwen2ForCausalLM(config).state_dict().items()}
    assert build(config.to_dict(), tmp_path, Layout(tp=2))[1].shapes == theirs


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]

"""Runs the examples of the README and the docs as they are written.

A page's blocks run in order, in one namespace and an empty folder. Of a shell block, the samebits
commands run. The others install, or take minutes, so it is only checked that what they name exists.
A block that starts with a path as a comment is added to that file, in a copy of the tree.
"""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import samebits as sb
from samebits import cli
from samebits.cli.demo import MODEL
from samebits_conformance import cli as conformance
from tools import distributions
from tools.distributions import FOLDERS, ROOT

BLOCK = re.compile(r"^(?:<!-- needs: (\S+) -->\n)?```(python|sh)\n(.*?)^```$", re.M | re.S)
PAGES = [
    path.relative_to(ROOT).as_posix()
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
    if BLOCK.search(path.read_text("utf-8"))
]
ADDITION = re.compile(r"^```\w+\n# ((?:spec|packages)/\S+)\n(.*?)^```$", re.M | re.S)
COMMANDS = {"samebits": cli.main, "samebits-conformance": conformance.main}
SESSION = re.compile(r'@nox.session(?:\(name="(\w+)"\)|\ndef (\w+))')
SESSIONS = {"".join(names) for names in SESSION.findall((ROOT / "noxfile.py").read_text("utf-8"))}
CHECKED_IN = ("packages", "conformance", "benchmarks", "examples", "docs", "spec", "tools")


def write_stand_in(folder):
    """A tiny Llama. A local folder of the model's name is taken in place of the Hub's."""
    import tokenizers
    import torch
    import transformers

    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(["The capital of France"] * 2, special_tokens=["<end>"])
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    wrapped.pad_token = "<end>"
    wrapped.chat_template = "{{ messages[0].content }}"
    wrapped.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(wrapped),
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)


def is_here(need):
    backends = sb.backends()
    return backends[need].available if need in backends else importlib.util.find_spec(need)


def check_names(words):
    if words[1:2] == ["run.py"] or words[:2] == ["nox", "-s"]:
        assert words[2] in SESSIONS, f"there is no session {words[2]}"
    packages = {folder: name for name, folder in FOLDERS.items()}
    for word in words:
        path, _, extras = word.rpartition("#subdirectory=")[2].removeprefix("./").partition("[")
        if "/" in word and path.split("/")[0] in CHECKED_IN:
            assert (ROOT / path).exists(), f"there is no {path}"
            for extra in re.findall(r"\w+", extras):
                known = distributions.project(packages[path]).get("optional-dependencies", {})
                assert extra in known, f"{path} has no extra {extra}"


def run_shell(code, monkeypatch):
    for line in code.replace("\\\n", " ").splitlines():
        words = shlex.split(re.sub(r"(^|\s)#.*", "", line))
        if words and words[0].startswith("PYTHONPATH="):
            monkeypatch.syspath_prepend(ROOT / words.pop(0).partition("=")[2])
        if words and words[0] in COMMANDS:
            assert COMMANDS[words[0]](words[1:]) == 0, f"{line} failed"
        else:
            check_names(words)


def run_page(text, name, monkeypatch):
    """Gives what the blocks that it left out need."""
    variables, missing = {"__name__": "example"}, []
    for block in BLOCK.finditer(text):
        need, language, code = block.groups()
        if ADDITION.match(block[0]):
            continue
        if MODEL in code and not Path(MODEL).exists():
            write_stand_in(MODEL)
        if language == "python":
            # With the lines before it, so that a traceback has the page's numbers.
            compiled = compile("\n" * text.count("\n", 0, block.start(3)) + code, name, "exec")
        if need and not is_here(need):
            missing.append(need)
        elif language == "python":
            exec(compiled, variables)
        else:
            run_shell(code, monkeypatch)
    return missing


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, monkeypatch):
    if missing := run_page((ROOT / page).read_text("utf-8"), str(ROOT / page), monkeypatch):
        pytest.skip(f"the others ran, but not those that need {', '.join(missing)}")


@pytest.mark.slow
@pytest.mark.parametrize("page", ["docs/new-format.md", "docs/new-operation.md"])
def test_what_a_page_adds_passes_conformance(page):
    for part in ("spec", "packages/core/src", "packages/cpu/src", "conformance/src"):
        shutil.copytree(ROOT / part, part)
    text = (ROOT / page).read_text("utf-8")
    for path, code in ADDITION.findall(text):
        with Path(path).open("a", encoding="utf-8") as file:
            file.write(code)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, Path().glob("**/src")))}
    commands = re.findall(r"^python3 run.py conformance (.*)", text, re.M)
    assert len(commands) == 2
    for options in commands:
        command = [sys.executable, "-m", "samebits_conformance", *shlex.split(options)]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("language", "code", "message"),
    [
        ("python", "assert 1 == 2, 'wrong bits'", "wrong bits"),
        ("sh", "samebits inspect nothing.gguf  # A comment", "failed"),
        ("sh", "python3 run.py nothing", "no session nothing"),
        ("sh", "pip install ./packages/core \\\n  ./packages/metal", "no packages/metal"),
        ("sh", "pip install './packages/cuda[cuda11]'", "no extra cuda11"),
        ("sh", "pip install 'x @ git+$URL#subdirectory=packages/x'", "no packages/x"),
    ],
)
def test_a_broken_example_fails(language, code, message, monkeypatch):
    with pytest.raises(AssertionError, match=message):
        run_page(f"Text.\n\n```{language}\n{code}\n```\n", "page", monkeypatch)


def test_a_block_is_left_out_only_for_what_is_missing(monkeypatch):
    block = "<!-- needs: {} -->\n```python\n1 / 0\n```\n"
    assert run_page(block.format("no_such_module"), "page", monkeypatch) == ["no_such_module"]
    for need in ("reference", "numpy"):
        with pytest.raises(ZeroDivisionError):
            run_page(block.format(need), "page", monkeypatch)


def test_the_workflows_run_nothing_but_sessions():
    workflows = "".join(path.read_text() for path in ROOT.glob(".github/workflows/*.yml"))
    commands = re.findall(r"\brun: (.*)", workflows)
    assert commands
    for command in commands:
        assert command.startswith("python3 run.py ")
        check_names(command.split())

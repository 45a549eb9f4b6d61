"""Every way to write loses no file, and leaves the old model, the new one, or a clear error."""

import concurrent.futures
import itertools
import json
import os
import shutil
import stat
import struct
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

import samebits as sb
from samebits import cli

OTHERS = ("lora.safetensors", "f16.gguf", "optimizer.pt", ".env", "2_taxes/2025/a.pdf", "sub/b.txt")


def files(folder):
    return {
        p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()
    }


def plant(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return {name: name.encode() for name in names}


def digests(path):
    return [row.digest for row in sb.inspect_checkpoint(sb.load(path)).tensors]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def sharded(llama, tmp_path):
    sb.save(sb.load(llama), tmp_path / "sharded", max_shard_size="60KB")
    assert (tmp_path / "sharded/model-00001-of-00003.safetensors").exists()
    return tmp_path / "sharded"


@pytest.fixture(params=["command", "save", "save_model"])
def write(request, llama):
    """Writes the tiny Llama in NF4 over whatever is there, and raises a FileError if it cannot."""

    def command(out):
        words = ["quantize", str(llama), "--format", "nf4", "-o", str(out), "--overwrite", "-q"]
        if cli.main(words):
            raise sb.FileError(out, None, "refused")

    def save(out):
        sb.save(sb.quantize_checkpoint(sb.load(llama), "nf4"), out, overwrite=True)

    def save_model(out):
        from samebits.torch import load_model, save_model

        save_model(load_model(llama, format="nf4"), out)

    return {"command": command, "save": save, "save_model": save_model}[request.param]


@pytest.mark.parametrize("out", ["no/../work", "llama/config.json/../../work", "work/no/.."])
def test_the_path_that_is_judged_is_the_one_written(out, llama, refusal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mine = plant(tmp_path / "work", OTHERS)
    assert "it exists; --overwrite" in refusal("quantize", llama, "--format", "nf4", "-o", out)
    assert files(tmp_path / "work") == mine


def test_overwriting_takes_only_a_checkpoints_own_files(write, sharded):
    mine = plant(sharded, OTHERS)
    stale = plant(sharded, ["quantize_config.json", "model-00009-of-00009.safetensors"])
    index = json.loads((sharded / "model.safetensors.index.json").read_text())
    index["weight_map"]["extra"] = "mtp.safetensors"
    (sharded / "model.safetensors.index.json").write_text(json.dumps(index))
    stale |= plant(sharded, ["mtp.safetensors"])
    write(sharded)
    assert files(sharded).items() >= mine.items()
    assert files(sharded).keys() - mine.keys() - {"generation_config.json"} == {
        *("model.safetensors", "config.json", "tokenizer.json")
    }
    assert sb.load(sharded).layout == "bitsandbytes"


def test_an_old_template_goes_with_its_tokenizer_and_a_strangers_config_stays(
    llama, sharded, tmp_path
):
    old = plant(sharded, ["chat_template.jinja", "generation_config.json"])
    sb.save(dict(sb.load(llama)), sharded, overwrite=True)
    assert files(sharded).items() >= old.items()
    sb.save(sb.load(llama), sharded, overwrite=True)
    assert files(sharded).keys() == files(llama).keys()
    mine = plant(tmp_path / "work", ["config.json"])
    sb.save({"a": np.ones(2)}, tmp_path / "work", overwrite=True)
    assert files(tmp_path / "work").items() >= mine.items()


def test_every_entry_point_treats_a_path_alike(write, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (here := tmp_path / "here").mkdir()
    (tmp_path / "link").symlink_to("target")
    monkeypatch.chdir(here)
    for out, found in [("~/a", "a"), ("b/c/d", "here/b/c/d"), (".", "here"), ("../link", "target")]:
        write(out)
        assert sb.load(tmp_path / found).layout == "bitsandbytes"
    assert (tmp_path / "link").is_symlink()
    for out in ("", "config.json", "config.json/x", "~no-such-user/a"):
        with pytest.raises(sb.FileError):
            write(out)


def test_a_failure_takes_back_the_folders_that_it_made(tmp_path):
    with pytest.raises(ZeroDivisionError):
        sb.save({"a": np.ones(2)}, tmp_path / "a/b/c", progress=lambda *_: 1 / 0)
    assert not list(tmp_path.iterdir())


def test_what_stands_keeps_its_permissions(write, sharded):
    sharded.chmod(0o750)
    for path in sharded.iterdir():
        path.chmod(0o600 if path.name.startswith("model") else 0o640)
    before = sharded.stat().st_ino
    write(sharded)
    assert (mode(sharded), sharded.stat().st_ino) == (0o750, before)
    assert [mode(sharded / name) for name in ("model.safetensors", "config.json")] == [0o600, 0o640]


def test_a_file_keeps_its_permissions_and_a_hard_link_its_data(tmp_path):
    (out := tmp_path / "a.gguf").write_text("old")
    out.chmod(0o604)
    os.link(out, tmp_path / "twin")
    sb.save({"a": np.ones(2)}, out, overwrite=True)
    assert (mode(out), (tmp_path / "twin").read_text(), len(sb.load(out))) == (0o604, "old", 1)


def test_an_empty_mount_point_works(llama, run, tmp_path, monkeypatch):
    (mount := tmp_path / "mount").mkdir()
    (mount / "lost+found").mkdir()

    def within_one_file_system(move):
        def checked(source, target):
            assert mount in Path(source).parents and mount in Path(target).parents
            move(source, target)

        return checked

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, within_one_file_system(getattr(os, name)))
    run("quantize", llama, "--format", "nf4", "-o", mount)
    assert sb.load(mount).layout == "bitsandbytes"


@pytest.mark.parametrize(
    "words",
    [
        "quantize sharded --format nf4 -o sharded",
        "quantize sharded --format nf4 -o alias",
        "quantize linked --format nf4 -o sharded",
        "quantize sharded --format nf4 -o sharded/model-00001-of-00003.safetensors",
        "quantize sharded --format nf4 -o sharded/model-00000-of-00003.safetensors",
        "quantize sharded --format nf4 -o sharded/model.safetensors",
        "quantize sharded/model.safetensors.index.json --format nf4 -o alias/model.safetensors",
        "quantize ggufs --format q8_0 -o ggufs/q8.gguf",
        "quantize ggufs/f16.gguf --format q8_0 -o ggufs/f16.gguf",
        "convert llama --to safetensors -o llama",
        "inspect llama --html llama/model.safetensors",
        "inspect llama --html llama/tokenizer.json",
        "inspect llama --html llama/quantize_config.json",
        "inspect llama --against sharded --html sharded/model.safetensors.index.json",
    ],
)
def test_the_input_is_neither_replaced_nor_hidden(words, sharded, refusal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("alias").symlink_to("sharded")
    shutil.copytree(sharded, "linked", copy_function=os.symlink)
    sb.save(sb.convert_checkpoint(sb.load("llama"), "gguf"), "ggufs/f16.gguf")
    before = files(tmp_path)
    assert "the input" in refusal(*words.split(), "--overwrite")
    assert files(tmp_path) == before


def test_outputs_beside_the_input_that_harm_nothing(llama, run):
    before = digests(llama)
    for _ in range(2):
        run("convert", llama, "--to", "gguf", "-o", llama / "f16.gguf", "--overwrite")
        run(
            "quantize",
            llama / "f16.gguf",
            "--format",
            "q8_0",
            "-o",
            llama / "q.gguf",
            "--overwrite",
        )
        run("quantize", llama, "--format", "nf4", "-o", llama / "nf4", "--overwrite")
        run("inspect", llama, "--html", llama / "report.html", "--overwrite")
    assert digests(llama) == before


def test_data_behind_a_link_is_never_changed(llama, run, refusal, tmp_path):
    blobs = plant(tmp_path / "blobs", ["weights", "pooling/config.json"])
    (out := tmp_path / "snapshot").mkdir()
    (out / "model.safetensors").symlink_to("../blobs/weights")
    command = ("quantize", llama, "--format", "nf4", "--overwrite", "-o")
    assert "it is a link, and others may share" in refusal(*command, out / "model.safetensors")
    run(*command, out)
    plant(llama, ["1_Pooling/config.json"])
    (out / "1_Pooling").symlink_to("../blobs/pooling")
    assert "its 1_Pooling is a link" in refusal(*command, out)
    assert files(tmp_path / "blobs") == blobs


def test_a_folder_in_a_files_place_is_not_removed(write, tmp_path):
    mine = plant(tmp_path / "out", ["config.json/notes.txt"])
    with pytest.raises(sb.FileError):
        write(tmp_path / "out")
    assert files(tmp_path / "out") == mine


def test_ctrl_c_at_any_rename_brings_the_old_model_back(write, sharded, monkeypatch, capsys):
    before, replace = files(sharded), os.replace
    for moment in itertools.count():
        steps = itertools.count()

        def interrupted(source, target, moment=moment, steps=steps):
            for is_done in (False, True):
                if next(steps) == moment:
                    raise KeyboardInterrupt
                is_done or replace(source, target)

        monkeypatch.setattr(os, "replace", interrupted)
        try:
            write(sharded)
            break
        except (KeyboardInterrupt, sb.FileError):
            assert files(sharded) == before
    assert moment >= 2 * len(before)


def test_a_killed_run_is_noticed_and_loses_nothing(llama, sharded, run, python, capsys):
    before = files(sharded)
    python(f"""
        import os, samebits as sb
        replace = os.replace
        os.replace = lambda *paths: os._exit(0) if "new" in paths[0].parts else replace(*paths)
        sb.save(sb.load({str(llama)!r}), {str(sharded)!r}, overwrite=True)
    """)
    with pytest.raises(sb.FileError, match="a save was interrupted"):
        sb.load(sharded)
    (scratch,) = sharded.glob("*.partial")
    assert files(scratch / "old") == before
    with pytest.warns(UserWarning, match=f"{scratch} was left by a run that was killed"):
        sb.save(sb.load(llama), sharded, overwrite=True)
    assert digests(sharded) == digests(llama)


@pytest.mark.filterwarnings("ignore:.*unless that is still going")
def test_ranks_may_save_the_same_model_at_once(llama, tmp_path):
    def save(_):
        sb.save(sb.load(llama), tmp_path / "out", max_shard_size="40KB", overwrite=True)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(save, range(40)))
    assert digests(tmp_path / "out") == digests(llama)


def test_a_large_header_is_not_padded(tmp_path):
    w = sb.quantize(np.arange(64, dtype=np.float16)[None], "nf4")
    tensors = {f"experts.{index}.weight": w for index in range(1200)} | {"odd": np.ones(3, "u1")}
    sb.save(tensors, path := tmp_path / "a.safetensors")
    (length,) = struct.unpack("<Q", (data := path.read_bytes())[:8])
    assert length - len(data[8 : 8 + length].rstrip()) < 8
    assert len(huggingface_hub.parse_local_safetensors_file_metadata(path).tensors) == 4801
    assert set(digests(path)) == {row.digest for row in sb.inspect_checkpoint(tensors).tensors}

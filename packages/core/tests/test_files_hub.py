"""Hub names, through the Hub's own client and a stand-in server on this machine."""

import hashlib
import http.server
import json
import threading
import urllib.parse

import numpy as np
import pytest

import samebits as sb

COMMITS = {"main": "1" * 40, "v2": "2" * 40}


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves `root/OWNER/MODEL`, or `MODEL@v2` for that tag, and notes which files were fetched."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        owner, model, verb, *rest = path.removeprefix("/api/models").strip("/").split("/")
        commit = COMMITS.get(rest[0], rest[0])
        model += "" if commit == COMMITS["main"] else "@v2" if commit == COMMITS["v2"] else "@"
        folder, body = self.server.root / owner / model, None
        if verb == "resolve" and (file := folder.joinpath(*rest[1:])).is_file():
            body = file.read_bytes()
            self.server.fetched.add("/".join([model, *rest[1:]]))
        elif verb != "resolve" and folder.is_dir():
            body = json.dumps(listing(folder, verb, commit)).encode()
        self.send_response(404 if body is None else 200)
        body = body or b""
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


def listing(folder, verb, commit):
    files = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
    if verb != "tree":
        return {"id": folder.name, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
    data = {name: path.read_bytes() for name, path in files.items()}
    return [
        {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
        for name, body in data.items()
    ]


@pytest.fixture
def hub(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.fetched = tmp_path / "hub", set()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def client(hub, tmp_path, python):
    """Runs code in a process whose Hub is the stand-in, and gives the lines that it printed."""

    def run(code, offline=False):
        return python(
            code,
            HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}",
            HF_HOME=str(tmp_path / "home"),
            HF_HUB_CACHE=str(tmp_path / "cache"),
            HF_HUB_DISABLE_IMPLICIT_TOKEN="1",
            HF_HUB_DISABLE_TELEMETRY="1",
            HF_HUB_OFFLINE=str(int(offline)),
            no_proxy="127.0.0.1",
        ).splitlines()

    return run


def test_hub_names_fetch_only_what_is_needed(hub, llama, write_gguf, client):
    (owner := hub.root / "owner").mkdir(parents=True)
    sb.save(sb.load(llama), owner / "floats", max_shard_size="80KB")
    for name in ("1_Pooling", "original"):
        (owner / "floats" / name).mkdir()
        (owner / "floats" / name / "config.json").write_text("{}")
    needed = {p.relative_to(owner).as_posix() for p in owner.rglob("*.*")}
    for name in ("pytorch_model.bin", "consolidated.safetensors", "1_Pooling/pytorch_model.bin"):
        (owner / "floats" / name).write_text("a second copy")
    sb.save(sb.quantize_checkpoint(sb.load(llama), "int4_group", layout="awq"), owner / "awq")
    (owner / "awq/model.safetensors").rename(owner / "awq/4bit.safetensors")
    (owner / "ggml/q8").mkdir(parents=True)
    (owner / "ggml/.gitattributes").write_text("*.gguf filter=lfs")
    tensors = {name: np.ones(4, np.float32) for name in "abc"}
    write_gguf(tensors, name="hub/owner/ggml/q8/m.gguf", split_max_tensors=2)
    write_gguf(tensors, name="hub/owner/ggml/other.gguf")

    def load(*names, offline):
        code = f"""
            import samebits as sb
            for name in {names!r}:
                try:
                    print(sb.load("owner/" + name))
                except sb.FileError as error:
                    print(error)
        """
        return client(code, offline)

    names = ("floats", "awq/4bit.safetensors", "ggml/q8/m-00002-of-00002.gguf")
    *found, only_ggufs, no_file, no_model = load(*names, "ggml", "ggml/x.gguf", "x", offline=False)
    assert found == [
        "Checkpoint(11 tensors, layout='safetensors')",
        "Checkpoint(11 tensors, layout='awq')",
        "Checkpoint(3 tensors, layout='gguf')",
    ]
    assert only_ggufs.endswith("name a GGUF as owner/ggml/FILE.gguf")
    assert no_file.startswith("owner/ggml/x.gguf: there is no such file or folder, and the Hub")
    assert no_model.startswith("owner/x: there is no such file or folder, and the Hub")
    assert hub.fetched == needed - {"floats/original/config.json"} | {
        *("awq/4bit.safetensors", "awq/config.json", "ggml/.gitattributes"),
        *(f"ggml/q8/m-0000{index}-of-00002.gguf" for index in (1, 2)),
    }
    assert load(*names, offline=True) == found


def test_the_files_that_an_index_names_come_whatever_they_are_called(hub, client):
    homes = {"a": "model-00001-of-00001.safetensors", "b": "mtp[1].safetensors", "c": "sub/c.st"}
    (folder := hub.root / "owner/odd").mkdir(parents=True)
    for name, home in {**homes, "unlisted": "consolidated.safetensors"}.items():
        sb.save({name: np.ones(2)}, folder / home.replace(".st", ".safetensors"))
    (folder / "sub/c.safetensors").rename(folder / homes["c"])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    for name in (f"owner/odd/{homes['a']}", "owner/odd"):
        assert client(f"import samebits as sb; print(*sb.load({name!r}))") == ["a b c"]
    assert "odd/consolidated.safetensors" not in hub.fetched


def test_every_function_and_command_takes_a_revision(hub, llama, client, tmp_path):
    sb.save(sb.load(llama), hub.root / "owner/model")
    sb.save(sb.quantize_checkpoint(sb.load(llama), "nf4"), hub.root / "owner/model@v2")
    printed = client(f"""
        import contextlib, io, samebits as sb
        from samebits import cli, torch
        for name in ("owner/model", "owner/model/model.safetensors"):
            print(sb.load(name).layout, sb.load(name, revision="v2").layout)
        print(torch.load_model("owner/model", revision="v2").model.layers[0].mlp.up_proj.format)
        for words in (
            "inspect owner/model --against owner/model --against-revision v2",
            "convert owner/model --revision v2 --to bitsandbytes -o {tmp_path}/a",
            "quantize owner/model --revision v2 --format nf4 -o {tmp_path}/b",
            "inspect owner/model --revision v3",
        ):
            with contextlib.redirect_stdout(io.StringIO()) as text:
                status = cli.main([*words.split(), "-q"])
            print(status, "9." in text.getvalue())
    """)
    assert printed[:3] == [*["safetensors bitsandbytes"] * 2, "nf4"]
    assert printed[3:] == ["0 True", "0 False", "2 False", "2 False"]
    with pytest.raises(sb.FileError, match="a local path, so it has no revision 'v2'"):
        sb.load(llama, revision="v2")


def test_a_files_name_is_not_taken_for_a_repository():
    with pytest.raises(sb.FileError, match=r"no such file or folder$"):
        sb.load("owner/model.safetensors")

"""Hub names, through the Hub's own client and a stand-in server on this machine."""

import hashlib
import http.server
import json
import threading
import urllib.parse

import numpy as np
import pytest

import samebits as sb

COMMIT = "1" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the folders `root/OWNER/MODEL`, and notes which files were fetched."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        owner, model, verb, *rest = path.removeprefix("/api/models").strip("/").split("/")
        folder, body = self.server.root / owner / model, None
        if verb == "resolve" and (file := folder.joinpath(*rest[1:])).is_file():
            body = file.read_bytes()
            self.server.fetched.add("/".join([model, *rest[1:]]))
        elif verb != "resolve" and folder.is_dir():
            body = json.dumps(listing(folder, verb)).encode()
        self.send_response(404 if body is None else 200)
        body = body or b""
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


def listing(folder, verb):
    files = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
    if verb != "tree":
        return {"id": folder.name, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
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


def test_hub_names_fetch_only_what_is_needed(hub, llama, write_gguf, tmp_path, python):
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


def test_a_files_name_is_not_taken_for_a_repository():
    with pytest.raises(sb.FileError, match=r"no such file or folder$"):
        sb.load("owner/model.safetensors")

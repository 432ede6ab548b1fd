"""`oneflow.hub`, on files of this machine."""

import hashlib
import http.server
import shutil
import threading
import zipfile
from pathlib import Path

import pytest
import torch
from test_foreign_checkpoints import WEIGHTS, MakesFolder, write_directory

import braidflow as flow
from braidflow._oneflow import hub
from braidflow.errors import ArgumentError, CheckpointError


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ONEFLOW_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "hub"


def zipped(folder):
    path = shutil.make_archive(f"{folder}/model", "zip", folder / "saved")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("__MACOSX/._model", "")
        archive.writestr(".DS_Store", "")
    return folder / "model.zip"


@pytest.mark.parametrize("kind", ["folder", "flat", "pytorch", "pytorch in a zip"])
def test_a_download_is_loaded_and_kept(tmp_path, cache, kind):
    (tmp_path / "saved").mkdir()
    source = tmp_path / "saved" if kind == "flat" else tmp_path / "saved" / "model"
    if "pytorch" in kind:
        torch.save({"model": WEIGHTS}, source)
    else:
        write_directory(source)
    source = source if kind == "pytorch" else zipped(tmp_path)
    for _ in range(2):
        bias = hub.load_state_dict_from_url(source.as_uri(), progress=False)["model"]["bias"]
        assert isinstance(bias, flow.Tensor) and bias.tolist() == [1, -2]
        source.unlink(missing_ok=True)
    assert [path.name for path in (cache / "checkpoints").iterdir()] == [source.name]


def test_a_bad_download_runs_no_code_and_is_not_kept(tmp_path, cache):
    source = tmp_path / "model.pth"
    torch.save(MakesFolder(tmp_path / "made"), source)
    for data in (source.read_bytes(), source.read_bytes()[:99], b"<html>"):
        source.write_bytes(data)
        with pytest.raises(CheckpointError, match=r"model\.pth"):
            hub.load_state_dict_from_url(source.as_uri())
    assert not (tmp_path / "made").exists() and not [*(cache / "checkpoints").iterdir()]


def test_the_hash_is_checked_or_refused(tmp_path):
    torch.save({"step": 3}, source := tmp_path / "model.pth")
    digest = hashlib.sha256(source.read_bytes()).hexdigest()

    def load(name):
        return hub.load_state_dict_from_url(source.as_uri(), check_hash=True, file_name=name)

    assert load(f"model-{digest[:8]}.pth") == {"step": 3}
    with pytest.raises(CheckpointError, match=digest):
        load("model-00000000.pth")
    with pytest.raises(ArgumentError, match="check_hash needs"):
        load(None)


def test_a_download_that_breaks_off_leaves_the_old_file(tmp_path, monkeypatch):
    class Halving(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "8")
            self.end_headers()
            self.wfile.write(b"half")

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (kept := tmp_path / "data").write_bytes(b"old")
    with http.server.HTTPServer(("127.0.0.1", 0), Halving) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(OSError, match="4 out of 8 bytes"):
            hub.download_url_to_file(f"http://127.0.0.1:{server.server_port}/data", kept)
    with pytest.raises(CheckpointError, match="SHA-256"):
        hub.download_url_to_file(Path(__file__).as_uri(), kept, hash_prefix="00000000")
    assert [*tmp_path.iterdir()] == [kept] and kept.read_bytes() == b"old"


def test_repositories_are_in_oneflows_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "urlopen", lambda *_, **__: pytest.fail("it is not cached"))
    monkeypatch.setattr(hub, "_chosen_dir", None)
    before, repository = torch.hub.get_dir(), tmp_path / "owner_models_main"
    hub.set_dir(tmp_path)
    repository.mkdir()
    (repository / "hubconf.py").write_text("def double(x):\n  'Twice.'\n  return 2 * x")
    assert hub.list("owner/models:main", trust_repo=True) == ["double"]
    assert hub.help("owner/models:main", "double", trust_repo=True) == "Twice."
    assert hub.load("owner/models:main", "double", 2, trust_repo=True) == 4
    assert hub.load(str(repository), "double", x=3, source="local") == 6
    assert (hub.get_dir(), torch.hub.get_dir()) == (str(tmp_path), before)

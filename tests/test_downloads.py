"""Dataset downloads from a local HTTP server, and archive extraction."""

import hashlib
import http.server
import os
import shutil
import subprocess
import threading
import zipfile

import pytest
from conftest import run_cli

from twoview.core.errors import TwoviewError
from twoview.data import downloads
from twoview.data.downloads import Download, download_manifest_files, extract_archive, get_manifest


@pytest.fixture
def download_server(tmp_path, monkeypatch):
    """A manifest factory for an archive on a local server, and the requested byte offsets.

    The server first responds with each of `faults`: a status code, a response body, or "truncate"
    to close the connection after a partial body.
    """
    monkeypatch.setattr(downloads, "_RETRY_DELAY_SECONDS", (0, 0))
    (tmp_path / "site").mkdir()
    archive = tmp_path / "site/videos.zip"
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("Run/a.avi", "frames")
        file.writestr("Run/a.avi.notes", bytes(300_000))
    requested_offsets = []
    pending_faults = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers["Range"][6:-1])
            requested_offsets.append(start)
            fault = pending_faults.pop(0) if pending_faults else None
            status = fault if isinstance(fault, int) else 206
            body = archive.read_bytes()[start * (status == 206) :]
            body = fault if isinstance(fault, bytes) else body
            self.send_response(status)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body[: 2**16] if fault == "truncate" else body)

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/videos.zip"
    checksum = f"sha256:{hashlib.sha256(archive.read_bytes()).hexdigest()}"

    def create_manifest(*faults, **overrides):
        pending_faults.extend(faults)
        download = Download(**{"file": "videos.zip", "url": url, "checksum": checksum} | overrides)
        return get_manifest("ucf101").model_copy(update={"downloads": [download]})

    yield create_manifest, requested_offsets
    server.shutdown()


def test_download_is_verified_extracted_and_not_repeated(download_server, tmp_path):
    create_manifest, requested_offsets = download_server
    for _ in range(2):
        assert download_manifest_files(create_manifest(), tmp_path / "data") == []
    assert (tmp_path / "data/videos/Run/a.avi").read_text() == "frames"
    assert len(requested_offsets) == 1


def test_download_with_checksum_mismatch_writes_no_files(download_server, tmp_path):
    with pytest.raises(TwoviewError, match="videos.zip: could not be downloaded"):
        download_manifest_files(
            download_server[0](checksum="sha256:" + "0" * 64), tmp_path / "data"
        )
    assert not any(path.stat().st_size for path in (tmp_path / "data").iterdir())


def test_interrupted_download_resumes_within_and_across_calls(download_server, tmp_path):
    create_manifest, requested_offsets = download_server
    with pytest.raises(TwoviewError, match="503"):
        download_manifest_files(
            create_manifest("truncate", "truncate", 503, 503), tmp_path / "data"
        )
    assert download_manifest_files(create_manifest(), tmp_path / "data") == []
    assert requested_offsets == [0, 2**16, 2**17, 2**17, 2**17]


def test_download_restarts_without_range_support_and_does_not_retry_404(download_server, tmp_path):
    create_manifest, requested_offsets = download_server
    assert download_manifest_files(create_manifest("truncate", 200), tmp_path / "data") == []
    with pytest.raises(TwoviewError, match="404"):
        download_manifest_files(create_manifest(404), tmp_path / "other")
    assert len(requested_offsets) == 3


def test_download_rejects_an_html_response_without_a_checksum(download_server, tmp_path):
    with pytest.raises(TwoviewError, match="a web page"):
        download_manifest_files(
            download_server[0](b"\n<!DOCTYPE html>Quota exceeded", checksum=None), tmp_path
        )
    assert download_manifest_files(download_server[0](checksum=None), tmp_path) == []


def test_downloaded_files_are_world_readable(download_server, tmp_path):
    previous_umask = os.umask(0o022)
    download_manifest_files(download_server[0](), tmp_path / "data")
    os.umask(previous_umask)
    assert all(path.stat().st_mode & 0o004 for path in (tmp_path / "data").rglob("*"))


def test_manual_download_is_verified_and_not_deleted(download_server, tmp_path):
    assert download_manifest_files(download_server[0](url=None), tmp_path) == ["videos.zip"]
    (tmp_path / "videos.zip").write_text("truncated")
    with pytest.raises(TwoviewError, match="wrong checksum"):
        download_manifest_files(download_server[0](), tmp_path)
    assert (tmp_path / "videos.zip").read_text() == "truncated"


@pytest.mark.parametrize("suffix", [".zip", ".rar"])
def test_extract_archive_rejects_path_traversal(tmp_path, suffix):
    """bsdtar detects the format by content, so a zip named .rar exercises the RAR code path."""
    if suffix == ".rar" and not shutil.which("bsdtar"):
        pytest.skip("bsdtar is not installed")
    archive = tmp_path / f"bad{suffix}"
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("../escaped", "")
    with pytest.raises(TwoviewError, match=f"bad{suffix}"):
        extract_archive(archive, tmp_path / "out")
    assert not (tmp_path / "escaped").exists()


@pytest.mark.skipif(not shutil.which("bsdtar"), reason="bsdtar is not installed")
def test_download_extracts_nested_archives(download_server, tmp_path):
    shutil.copy(tmp_path / "site/videos.zip", tmp_path / "run.rar")
    subprocess.run(["bsdtar", "-cf", "all.rar", "run.rar"], cwd=tmp_path, check=True)
    download_manifest_files(download_server[0](file="all.rar", url=None, checksum=None), tmp_path)
    assert {path.name for path in (tmp_path / "all").rglob("*")} == {"Run", "a.avi", "a.avi.notes"}


def test_data_command_lists_downloads_and_checks_datasets(tmp_path, clip_directory):
    assert all(name in run_cli("data") for name in ("ucf101", "slowfast-r101-k400"))
    assert "drive.google.com" in run_cli(
        "data", "download", "haa500", "--out", tmp_path, expect_failure=True
    )
    assert "No problems" in run_cli("data", "check", clip_directory)


def test_data_check_counts_the_missing_ucf101_videos(shared_directory):
    assert "13020 listed videos are missing" in run_cli(
        "data", "check", shared_directory / "ucf101", expect_failure=True
    )

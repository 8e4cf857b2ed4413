import gzip
import hashlib
import struct
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pooch
import pytest

from pp_bounded.experiments import _data, load_fashion_mnist, load_mnist

IMAGES, LABELS = "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"
FILES = {
    IMAGES: struct.pack(">4I", 2051, 2, 2, 3) + bytes([0, 51, 102, 153, 204, 255] * 2),
    LABELS: struct.pack(">2I", 2049, 2) + bytes([7, 2]),
}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A two-image MNIST whose home is a loopback server."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            body = server.files.get(self.path)
            self.send_response(404 if body is None else 200)
            self.end_headers()
            self.wfile.write(body or b"")

        def log_message(self, *args):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.requests = []
    server.files = {f"/a/{name}.gz": gzip.compress(content) for name, content in FILES.items()}
    source = _data._MNIST._replace(
        url=f"http://127.0.0.1:{server.server_port}/a/",
        checksums={name: hashlib.sha256(content).hexdigest() for name, content in FILES.items()},
    )
    monkeypatch.setattr(_data, "_MNIST", source)
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("PP_BOUNDED_DATA", raising=False)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def write(folder, rename=str, encode=bytes):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in FILES.items():
        (folder / rename(name)).write_bytes(encode(content))


def assert_is_the_sample(data):
    assert (data.x.shape, data.x.dtype, data.y.dtype) == ((2, 2, 3, 1), "float32", "int32")
    np.testing.assert_allclose(data.x[1, :, :, 0], [[0, 0.2, 0.4], [0.6, 0.8, 1]])
    assert data.y.tolist() == [7, 2]


@pytest.mark.parametrize(
    ("folder", "rename", "encode"),
    [
        ("mnist", str, bytes),
        ("mnist", "{}.gz".format, gzip.compress),
        ("mnist", "{}.gz".format, bytes),
        ("mnist", lambda name: name.replace("-idx", ".idx"), gzip.compress),
        ("MNIST/raw", str, bytes),
        (".", str, bytes),
    ],
)
def test_every_usual_spelling_and_packing_reads_the_same(server, tmp_path, folder, rename, encode):
    write(tmp_path / folder, rename, encode)
    assert_is_the_sample(load_mnist("test", data_dir=tmp_path))
    assert not server.requests


def test_the_variable_names_the_folder_unless_the_argument_does(server, tmp_path, monkeypatch):
    write(tmp_path / "mnist")
    monkeypatch.setenv("PP_BOUNDED_DATA", str(tmp_path))
    assert_is_the_sample(load_mnist("test"))
    with pytest.raises(FileNotFoundError, match=f"no {IMAGES}.*elsewhere"):
        load_mnist("test", data_dir=tmp_path / "elsewhere")
    assert not server.requests


@pytest.mark.parametrize(
    "content",
    [FILES[LABELS][:-1], gzip.compress(FILES[LABELS])[:-9], FILES[IMAGES], b"", b"\x1f\x8bxyz" * 9],
    ids=["cut", "cut gzip", "another file", "empty", "damaged gzip"],
)
def test_a_wrong_file_is_named(server, tmp_path, content):
    write(tmp_path)
    (tmp_path / LABELS).write_bytes(content)
    with pytest.raises(ValueError, match=f"{LABELS} is cut off.*Replace it"):
        load_mnist("test", data_dir=tmp_path)


def test_files_are_downloaded_once(server):
    assert_is_the_sample(load_mnist("test"))
    assert_is_the_sample(load_mnist("test"))
    assert server.requests == [f"/a/{IMAGES}.gz", f"/a/{LABELS}.gz"]


def test_a_missing_download_names_the_way_round_it(server):
    server.files = {}
    with pytest.raises(OSError, match=r"404.*PP_BOUNDED_DATA"):
        load_mnist("test")


def test_a_cut_off_download_is_named_and_the_next_call_fetches_it_again(server):
    whole = server.files[f"/a/{IMAGES}.gz"]
    server.files[f"/a/{IMAGES}.gz"] = whole[:-12]
    with pytest.raises(ValueError, match=f"{IMAGES}.gz is cut off.*deleted"):
        load_mnist("test")
    server.files[f"/a/{IMAGES}.gz"] = whole
    assert_is_the_sample(load_mnist("test"))


def test_only_downloading_needs_pooch(server, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pooch", None)
    with pytest.raises(ImportError, match=r"needs pooch.*\[studies\]"):
        load_mnist("test")
    write(tmp_path)
    assert_is_the_sample(load_mnist("test", data_dir=tmp_path))


def test_fashion_mnist_offers_only_its_test_set(tmp_path):
    with pytest.raises(ValueError, match="must be 'test' for fashion-mnist"):
        load_fashion_mnist("train", data_dir=tmp_path)


def test_the_real_files_have_their_published_statistics(data_dir):
    train, test = (load_mnist(split, data_dir=data_dir) for split in ("train", "test"))
    assert (train.x.shape, test.x.shape) == ((60000, 28, 28, 1), (10000, 28, 28, 1))
    assert train.x.mean() == pytest.approx(0.1307, abs=1e-4)
    assert test.y[:5].tolist() == [7, 2, 1, 0, 4]
    assert np.bincount(load_fashion_mnist(data_dir=data_dir).y).tolist() == [1000] * 10

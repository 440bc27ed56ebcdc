"""A web server on loopback that can misbehave, and small stand-ins for the official files."""

import hashlib
import json
import pickle
import re
import shutil
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from support import ROOT

#: Answers that are not the file, and whether they state their length.
IMPOSTORS = {
    "login page": (b"<!DOCTYPE html>\n<html>Please log in</html>", True),
    "denial": (b"Access denied", True),
    "denial without length": (b"Access denied", False),
    "flood": (bytes(3_000_000), False),
}
#: The tokens of an account that may read the hub's gated model, and of one that may not yet.
GRANTED_TOKEN, WAITING_TOKEN = "hf_granted", "hf_waiting"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, address = self.server, urlsplit(self.path)
        server.logins.append(self.headers.get("Authorization"))
        path, server.query = server.folder / address.path.rpartition("/")[2], address.query
        fault = server.faults.pop(0) if server.faults else ""
        wanted = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
        first = int(wanted[1]) if wanted and "ignore ranges" not in fault else 0
        server.requests.append((path.name, int(wanted[1]) if wanted else 0))
        if not path.is_file() or fault == "busy":
            return self.send_error(503 if fault else 404)
        whole = path.read_bytes()
        if fault in IMPOSTORS:
            return self.send_impostor(*IMPOSTORS[fault])
        if first >= len(whole) > 0:
            return self.send_error(416)
        body = whole[first:]
        self.send_response(206 if first else 200)
        if first:
            self.send_header("Content-Range", f"bytes {first}-{len(whole) - 1}/{len(whole)}")
        if "no length" not in fault:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if "wrong bytes" in fault:
            body = body[::-1]
        self.wfile.write(body[: len(body) // 2] if "cut" in fault else body)
        return None

    def send_impostor(self, body, has_length):
        self.send_response(200)
        if has_length:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body)

    def log_message(self, *ignored):
        pass


class HubHandler(Handler):
    """Answers as the hub does for a gated model and a public data set.

    Large files lie on a second server, whose address is `server.storage`.
    """

    def do_GET(self):
        server, login = self.server, self.headers.get("Authorization")
        server.paths.append(self.path)
        if not self.path.startswith("/datasets/") and login != f"Bearer {GRANTED_TOKEN}":
            return self.send_error(403 if login == f"Bearer {WAITING_TOKEN}" else 401)
        if self.path.endswith(".json"):
            return super().do_GET()
        self.send_response(302)
        self.send_header("Location", f"{server.storage}/{Path(self.path).name}?Signature=s1gned")
        self.end_headers()
        return None


@contextmanager
def serving(folder, handler=Handler):
    """Each request takes the next of `server.faults`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.folder, server.faults, server.requests = Path(folder), [], []
        server.logins, server.paths = [], []
        server.url = f"http://127.0.0.1:{server.server_port}/files"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def stand_in_for(benchmark, files, target):
    """A copy of a benchmark whose manifest has the sizes and checksums of those in `files`."""
    folder = shutil.copytree(ROOT / "benchmarks" / benchmark, target / benchmark)
    head, *downloads = (folder / "benchmark.toml").read_text().split("[[downloads]]")
    for number, text in enumerate(downloads):
        contents = (files / re.search(r'url = ".*/(.*)"', text)[1]).read_bytes()
        text = re.sub(r"bytes = .*", f"bytes = {len(contents)}", text)
        text = re.sub(r"estimated_gb = .*", f"estimated_gb = {len(contents) / 1e9:.9f}", text)
        checksum = json.dumps(f"md5:{hashlib.md5(contents).hexdigest()}")
        downloads[number] = re.sub(r"checksum = .*", f"checksum = {checksum}", text)
    head = re.sub(r"fetched_gb = .*", "fetched_gb = 0.01", head)
    (folder / "benchmark.toml").write_text("[[downloads]]".join([head, *downloads]))
    return folder


def write_coco_archives(folder):
    from trainmark.benchmarks.maskrcnn import quick_data

    tree = folder / "tree"
    (tree / "annotations").mkdir(parents=True)
    for split in ("train", "val"):
        document, encoded = quick_data.compose(split)
        document["images"] = document["images"][:16]
        kept = {image["id"] for image in document["images"]}
        document["annotations"] = [
            entry for entry in document["annotations"] if entry["image_id"] in kept
        ]
        (tree / f"annotations/instances_{split}2017.json").write_text(json.dumps(document))
        (tree / f"{split}2017").mkdir()
        for image, contents in zip(document["images"], encoded, strict=False):
            (tree / f"{split}2017" / image["file_name"]).write_bytes(contents)
        shutil.make_archive(folder / f"{split}2017", "zip", tree, f"{split}2017")
    shutil.make_archive(folder / "annotations_trainval2017", "zip", tree, "annotations")
    (folder / "R-50.pkl").write_bytes(pickle.dumps({"conv1_w": np.zeros(3, np.float32)}, 2))


def write_c4_files(folder):
    """Write files of C4's names, whose tokens only count to 7, so a tiny model learns them."""
    from trainmark.data.text.megatron import writing_indexed

    folder.mkdir(parents=True)
    for name in ("c4-train.en_6", "c4-validation-91205-samples.en"):
        with writing_indexed(folder / f"{name}_text_document.idx", vocab_size=256) as writer:
            for _ in range(200):
                writer.add(list(range(8)) * 20)
    for name in ("LICENSE.txt", "NOTICE.txt"):
        (folder / name).write_text("A stand-in.")


def write_lora_weights(folder, seed=0):
    """Write the quick model in as many parts as MLPerf's. Any seed gives the same index."""
    from safetensors.numpy import save_file

    from trainmark.benchmarks.llama2_70b_lora.recipe import QUICK_MODEL, SIZES

    size, random = SIZES[QUICK_MODEL], np.random.default_rng(seed)
    width, inner = size.width, size.inner_width
    layer = {f"self_attn.{name}_proj": (width, width) for name in "qo"}
    layer |= {f"self_attn.{name}_proj": (size.key_width, width) for name in "kv"}
    layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)}
    layer |= {"mlp.down_proj": (width, inner)}
    layer |= {"input_layernorm": width, "post_attention_layernorm": width}
    shapes = {"model.embed_tokens": (256, width), "model.norm": width, "lm_head": (256, width)}
    for number in range(size.layers):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    folder.mkdir(parents=True, exist_ok=True)
    parts, weight_map = {}, {}
    for number, (name, shape) in enumerate(shapes.items()):
        part = weight_map[f"{name}.weight"] = f"model-{number % 29 + 1:05}-of-00029.safetensors"
        values = random.normal(0, 0.02, shape).astype(np.float16)
        parts.setdefault(part, {})[f"{name}.weight"] = values
    for part, tensors in parts.items():
        save_file(tensors, folder / part)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text("{}")


def lora_stand_in(target):
    """Write small files of MLPerf's names, and return a benchmark that takes them for official."""
    import pyarrow.parquet

    files, random = target / "files", np.random.default_rng(0)
    write_lora_weights(files)
    for split, count in (("train", 24), ("validation", 5)):
        ids = random.integers(256, size=(count, 16)).tolist()
        table = pyarrow.table({"input_ids": ids, "labels": ids})
        pyarrow.parquet.write_table(table, files / f"{split}-00000-of-00001.parquet")
    folder = stand_in_for("llama2_70b_lora", files, target)
    text = (folder / "benchmark.toml").read_text().replace('"llama2-70b"', '"llama2-quick"')
    sizes = {"train_samples": 24, "eval_samples": 5, "vocab_size": 256, "max_length": 16}
    for key, value in sizes.items():
        text = re.sub(rf"\n{key} = .*", f"\n{key} = {value}", text, count=1)
    (folder / "benchmark.toml").write_text(text)
    return folder


if __name__ == "__main__":
    # Serves a folder until its input ends, for a host that has a loopback of its own.
    with serving(sys.argv[1]) as server:
        print(server.url, flush=True)
        sys.stdin.read()

"""A Hub that fails is not a Hub without the file. The Hub here is a small server on the loopback interface."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.hf import models

# The Hub's client reads its address once, on import. So one process of its own loads all the models.
LOAD_EACH = """
import json, sys, time
from huggingface_hub import constants
from ptec import PtecError, hf

time.sleep = lambda seconds: None  # The client waits between its attempts.
outcomes = {}
for case in sys.argv[1:]:
    name, _, offline = case.partition(" ")
    constants.HF_HUB_OFFLINE = bool(offline)
    try:
        source = hf.load(name)
        call = source._trials(None)[0].inputs
        outcomes[case] = f"tokenizer {source._companion is not None}, input {list(call[0].shape)}"
    except PtecError as error:
        outcomes[case] = str(error)
print(json.dumps(outcomes))
"""
# A name is MODEL/FAILURE-FILE.
CASES = {
    "text/sound": "tokenizer True",
    "text/sound offline": "tokenizer True",
    "text/404-tokenizer": "tokenizer False",
    "text/404-tokenizer offline": "tokenizer False",
    "text/drop-tokenizer.json": "Cannot get tokenizer.json of text/drop-tokenizer.json from the Hugging Face Hub",
    "text/drop-tokenizer.json offline": "HF_HUB_OFFLINE",
    "text/503-tokenizer.json": "status 503",
    "text/429-tokenizer_config": "Cannot get tokenizer_config.json",
    "text/drop-chat_template": "Cannot get chat_template.jinja",
    "text/500-generation_config": "Cannot get generation_config.json",
    "text/drop-config": "Check the connection",
    "text/401-config": "Hub gave no model of that name",
    "text/404-config": "Hub gave no model of that name",
    "image/sound": "input [1, 3, 24, 40]",
    "image/404-preprocessor": "input [1, 3, 224, 224]",
    "image/drop-preprocessor": "Cannot get preprocessor_config.json",
}


class Hub(BaseHTTPRequestHandler):
    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        headers |= {"Content_Length": len(body), "X_Repo_Commit": "0" * 40, "ETag": hashlib.sha1(body).hexdigest()}
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        if "/resolve/" not in self.path:
            return self.answer(404, X_Error_Code="EntryNotFound")
        _, model, case, _, _, name = self.path.split("/", 5)
        failure, _, failing = case.partition("-")
        path, fails = self.server.folder / model / name, failing and name.startswith(failing)
        if fails and failure == "drop":
            return None
        if fails and failure != "404":
            return self.answer(int(failure))
        if fails or not path.is_file():
            return self.answer(404, X_Error_Code="EntryNotFound")
        return self.answer(200, path.read_bytes())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def outcomes(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = folder
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(folder / "home")}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        try:
            command = [sys.executable, "-c", LOAD_EACH, *CASES]
            return json.loads(subprocess.check_output(command, env=environment, timeout=300))
        finally:
            server.shutdown()


def test_only_a_missing_file_counts_as_missing(tmp_path):
    models.saved(tmp_path / "text", "BertModel", **models.TEXT_ENCODER)
    models.tokenizer().save_pretrained(tmp_path / "text")
    models.saved(tmp_path / "image", "ResNetForImageClassification", hidden_sizes=[16], depths=[1])
    (tmp_path / "image" / "preprocessor_config.json").write_text(json.dumps({"size": {"height": 24, "width": 40}}))
    found = outcomes(tmp_path)
    assert {case: found[case] for case, expected in CASES.items() if expected not in found[case]} == {}

"""Test deploy/push with real buildah and a real registry on loopback that requires a login."""

import base64
import http.client
import json
import re
import ssl
import subprocess
from pathlib import Path

import pytest

from tests.deploy.helpers import (
    create_buildah_store,
    find_executable,
    run_buildah,
    run_command,
    run_deploy_script,
)

pytestmark = pytest.mark.long

USER, PASSWORD = "robot", "dummy pass'word"
PASSWORD_HASH = "$2b$04$2aFULSWXgEXrgbG4N8LpP.lZbyk9LOw/E6BahqBWF/upCkdPogUay"


@pytest.fixture
def registry(tmp_path):
    (tmp_path / "users").write_text(f"{USER}:{PASSWORD_HASH}\n")
    certificate, key = str(tmp_path / "certificate.pem"), str(tmp_path / "key.pem")
    subject = ("-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1")
    run_command("openssl", "req", "-x509", "-nodes", *subject, "-out", certificate, "-keyout", key)
    config = {
        "version": "0.1",
        "storage": {"inmemory": {}},
        "http": {"addr": "127.0.0.1:0", "tls": {"certificate": certificate, "key": key}},
        "auth": {"htpasswd": {"realm": "test", "path": str(tmp_path / "users")}},
    }
    (tmp_path / "registry.yml").write_text(json.dumps(config))
    command = [find_executable("docker-registry"), "serve", tmp_path / "registry.yml"]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as server:
        try:
            matches = (re.search(r"listening on (127[\d.:]+)", line) for line in server.stderr)
            yield next(filter(None, matches))[1]
        finally:
            server.terminate()


def test_push_uploads_verified_image(registry, tmp_path):
    (tmp_path / "store").mkdir()
    certificate = str(tmp_path / "certificate.pem")
    with create_buildah_store(tmp_path / "store") as env:
        env |= {
            "SSL_CERT_FILE": certificate,
            "REGISTRY": f"{registry}/team",
            "TAG": "1.0",
            "REGISTRY_USER": USER,
        }
        container = run_buildah(env, "from", "scratch")
        image_id = run_buildah(env, "commit", container, f"{registry}/team/kimi-mi300x:1.0")
        Path(env["REPORTS"]).mkdir()
        Path(env["REPORTS"], "verified-image").write_text(image_id)

        rejected_push = run_deploy_script("push", env | {"REGISTRY_PASSWORD": "wrong"}, check=False)
        assert "invalid username/password" in rejected_push.stderr
        run_deploy_script("push", env | {"REGISTRY_PASSWORD": PASSWORD})

    client = http.client.HTTPSConnection(
        registry, context=ssl.create_default_context(cafile=certificate)
    )
    headers = {"Authorization": "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()}
    client.request("GET", "/v2/team/kimi-mi300x/tags/list", headers=headers)
    assert json.load(client.getresponse())["tags"] == ["1.0"]

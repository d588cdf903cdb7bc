"""`make setup` goes on without libtpu only if the registry withholds it, and never on a TPU host.

pip is the real one, and asks a mock registry on loopback. uv is a stand-in that writes down what it was told.
"""

import http.server
import os
import platform
import subprocess
import sys
import threading

import pytest

from tests.support.isolated import ROOT

pytestmark = [
    pytest.mark.default_stack,
    pytest.mark.skipif(
        (sys.platform, platform.machine()) != ("linux", "x86_64") or sys.version_info >= (3, 14),
        reason="libtpu has no wheel for this platform, so set-up does not ask for it",
    ),
]


class Registry(http.server.BaseHTTPRequestHandler):
    """The first part of the path says how to answer."""

    def do_GET(self):
        answer = self.path.split("/")[1]
        if answer == "dropped":
            return
        page = b'<a href="libtpu-1.0-py3-none-any.whl">libtpu</a>' if answer == "offered" else b""
        self.send_response(int(answer) if answer.isdigit() else 200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(page)


@pytest.fixture(scope="module")
def registry():
    with http.server.HTTPServer(("127.0.0.1", 0), Registry) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def set_up(venv, *settings, **variables):
    """(whether it finished, its output, what uv left out, or None if uv was not run)."""
    scripts = {"python": f'exec "{sys.executable}" "$@"', "uv": f'cat "${{UV_EXCLUDE:-/dev/null}}" >"{venv}/left_out"'}
    (venv / "bin").mkdir()
    for name, line in scripts.items():
        (venv / "bin" / name).write_text(f"#!/bin/sh\n{line}\n")
        (venv / "bin" / name).chmod(0o755)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "UV_", "MAKE"))}
    environment |= {"PIP_CONFIG_FILE": os.devnull, "PIP_RETRIES": "0", "PIP_NO_CACHE_DIR": "1", "no_proxy": "*"}
    environment |= {"PIP_DISABLE_PIP_VERSION_CHECK": "1", **variables}
    command = ["make", "--silent", "-C", ROOT, "setup", f"VENV={venv}", f"PYTHON={sys.executable}", *settings]
    make = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert (venv / ".installed").exists() == (make.returncode == 0)
    left_out = (venv / "left_out").read_text().split() if (venv / "left_out").exists() else None
    return make.returncode == 0, make.stdout + make.stderr, left_out


def set_up_from(registry, venv, answers):
    """Without the closing imports, which take seconds."""
    first, *others = (f"{registry}/{answer}" for answer in answers.split())
    return set_up(venv, "IS_USABLE=pass", PIP_INDEX_URL=first, PIP_EXTRA_INDEX_URL=" ".join(others))


def test_libtpu_is_installed_if_any_registry_offers_it(registry, tmp_path):
    assert set_up_from(registry, tmp_path, "403 offered") == (True, "", [])


def test_if_every_registry_withholds_it_the_rest_is_installed_with_a_warning(registry, tmp_path):
    finished, output, left_out = set_up_from(registry, tmp_path, "403 404 empty")
    assert (finished, left_out) == (True, ["libtpu", "torch-tpu"])
    assert "WARNING: the package registry offers no libtpu" in output


@pytest.mark.parametrize(("answers", "cause"), [("404 dropped", "Connection"), ("503", "503"), ("401", "401")])
def test_any_other_failure_stops_it_and_is_named(registry, tmp_path, answers, cause):
    finished, output, left_out = set_up_from(registry, tmp_path, answers)
    assert (finished, left_out) == (False, None)
    assert "could not ask for libtpu" in output
    assert cause in output.replace(registry, "").replace(f"/{cause}/", "")


@pytest.mark.release
def test_on_a_tpu_host_it_fails_without_libtpu(tmp_path):
    mock = ROOT / "tests/support/tpu_host/sitecustomize.py"
    (tmp_path / "sitecustomize.py").write_text(f"{mock.read_text()}\nimport sys\nsys.modules['libtpu'] = None\n")
    finished, output, _ = set_up(tmp_path, PIP_NO_INDEX="1", PYTHONPATH=str(tmp_path))
    assert not finished
    assert "ERROR: this host has TPU chips, and libtpu could not be installed" in output

"""A real S3 server for the tests, SeaweedFS, and a proxy that breaks requests. All on loopback."""

import contextlib
import http.client
import http.server
import json
import os
import random
import shutil
import socket
import subprocess
import threading
import time

KEY, SECRET, BUCKET = "made-up-key", "made-up-secret", "bucket"
_LONGEST_LIFE = "20m"


def environment(endpoint):
    """With explicit keys and an endpoint, a client asks no metadata service."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


@contextlib.contextmanager
def server(folder):
    """Runs `weed` with its files in a folder, and gives its endpoint once it takes writes."""
    from obstore.store import S3Store

    weed = shutil.which("weed")
    assert weed, "--s3 needs SeaweedFS's `weed` on the PATH. conda-forge has it as seaweedfs."
    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity | {"actions": ["Admin"]}]}))
    names = [f"{x}.port{y}" for x in ("master", "volume", "filer", "s3") for y in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    command = [
        *("timeout", "-s", "KILL", _LONGEST_LIFE, weed, "server", "-s3", f"-dir={folder}"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=2048", "-volume.max=64"),
        *("-volume.preStopSeconds=0", "-volume.minFreeSpace=0", f"-s3.config={folder}/s3.json"),
        *("-filer.localSocket=filer.socket", "-s3.localSocket=s3.socket"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    options = {"access_key_id": KEY, "secret_access_key": SECRET, "endpoint": endpoint}
    options |= {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            command, cwd=folder, stdout=log, stderr=log, env={}, start_new_session=True
        ) as process,
    ):
        try:
            for attempts_left in reversed(range(300)):
                try:  # An administrator's first write makes the bucket.
                    S3Store(BUCKET, **options).put("ready", b"yes")
                    break
                except Exception:
                    assert attempts_left and process.poll() is None, (folder / "log").read_text()
                    time.sleep(0.2)
            yield endpoint
        finally:
            os.killpg(process.pid, 9)


@contextlib.contextmanager
def flaky_proxy(endpoint, share=0.25):
    """Gives an endpoint at which that share of the requests get a 503, or are dropped before or
    after the server has seen them, and the list of what it has done."""
    rng, faults = random.Random(0), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            fault = (
                rng.choice(["503", "before", "after", "midway"]) if rng.random() < share else None
            )
            faults.append(fault)
            if fault == "503":
                self.send_error(503)
            if fault in ("503", "before"):
                return
            connection = http.client.HTTPConnection(endpoint.removeprefix("http://"), timeout=60)
            with contextlib.closing(connection):
                connection.request(self.command, self.path, body, dict(self.headers))
                answer = connection.getresponse()
                data = answer.read()
            if fault == "after":
                return
            self.send_response_only(answer.status)
            for name, value in answer.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data[: len(data) // 2] if fault == "midway" else data)

        do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}", faults
        finally:
            proxy.shutdown()

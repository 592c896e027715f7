"""What `auricle serve --replicas` does on a Ray cluster: deploy the app, wait, and take it down again."""

import logging
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import ray
from ray import serve
from ray.exceptions import AuthenticationError, RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from auricle.cluster import proxy
from auricle.cluster.deployment import LOGGING, NAME, Arguments, application, cores_for, wants_gpu
from auricle.errors import SetupError
from auricle.server.settings import Listener, Scale, Settings

logger = logging.getLogger("auricle.cluster")

POLL_S = 0.2
CONNECT_TIMEOUT_S = 5
CONTROLLER_ENVIRONMENT = proxy.ENVIRONMENT | {
    # These would open further ports, on every interface.
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    # A proxy would fill its own node's replicas to the brim while the others stood idle.
    "RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING": "0",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",  # A busy node takes a while to import the guard.
    "PYTHONWARNINGS": "ignore::DeprecationWarning",
}


@contextmanager
def connected(address: str) -> Iterator[None]:
    try:
        if address != "auto":  # Ray would retry for minutes.
            parts = urlsplit(f"//{address}")
            if not parts.port:
                raise SetupError(f"--ray-address is the head's HOST:PORT, or auto, and not {address!r}.")
            socket.create_connection((parts.hostname, parts.port), CONNECT_TIMEOUT_S).close()
        ray.init(address, logging_level=logging.ERROR)
    except AuthenticationError:
        raise SetupError(f"Ray at {address} wants its token; set RAY_AUTH_TOKEN.") from None
    except (OSError, ValueError):
        raise SetupError(
            f"No Ray answers at {address}; give its head's HOST:PORT, on a node of it."
        ) from None
    except RuntimeError as error:  # Such as another version of Ray or of Python.
        raise SetupError(f"Ray at {address} cannot be used: {' '.join(str(error).split())}") from None
    try:
        yield
    finally:
        ray.shutdown()


def drive(settings: Settings, listener: Listener, scale: Scale, url: str) -> None:
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    if serve.status().proxies:
        raise SetupError(
            "Ray Serve already runs on this cluster, and Auricle's guard can only go into proxies that it "
            "starts; run `serve shutdown` first, or deploy from a Serve config."
        )
    app = application(_arguments(settings, listener, scale), scale.replicas)
    try:
        _start_guarded_proxies(listener)
        handle = _deploy(app)
        logger.info("Serving at %s, with replicas: %d", url, scale.replicas)
        _wait_for_sigterm()
        _drain(handle)
    finally:
        if scale.ray_address:  # A local Ray ends as a whole.
            serve.shutdown()
            proxy.withdraw()


def _arguments(settings: Settings, listener: Listener, scale: Scale) -> Arguments:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    on_gpus = wants_gpu(settings)
    node_cores = [node["CPU"] for node in nodes if "CPU" in node]
    cores = scale.replica_cores or (cores_for(scale.replicas, node_cores) if node_cores else 1)
    if on_gpus and not scale.replica_cores:
        cores = min(cores, 1)
    room = sum(
        min(int(node.get("CPU", 0) / cores), int(node.get("GPU", 0)) if on_gpus else scale.replicas)
        for node in nodes
    )
    if room < scale.replicas:
        each = f"{cores:g} cores{' and a GPU' if on_gpus else ''}"
        shortage = f"There is room for {room} of the {scale.replicas} replicas, at {each} each."
        if not scale.ray_address:
            raise SetupError(shortage)
        logger.warning("%s Waiting for more nodes.", shortage)
    return Arguments(
        settings=settings,
        replica_cores=cores,
        max_connections=listener.max_connections,
        shutdown_timeout_s=listener.shutdown_timeout_s,
    )


def _start_guarded_proxies(listener: Listener) -> None:
    options: dict[str, object] = {"host": listener.host, "port": listener.port}
    if certificate := listener.ssl_certfile:
        options["ssl_keyfile"] = str((listener.ssl_keyfile or certificate).absolute())
        options["ssl_certfile"] = str(certificate.absolute())
    try:
        serve.start(
            http_options=options,
            logging_config=LOGGING,
            controller_options={"runtime_env": {"env_vars": CONTROLLER_ENVIRONMENT}},
        )
    except (RayError, TimeoutError):
        raise SetupError("Ray's proxy did not start; its log, above, has the cause.") from None


def _deploy(app: serve.Application) -> DeploymentHandle:
    try:
        return serve.run(app, name=NAME)
    except RuntimeError:
        raise SetupError("The replicas did not start; their log, above, has the cause.") from None


def _wait_for_sigterm() -> None:
    try:
        while True:
            signal.pause()
    except SystemExit as stop:
        if stop.code != 128 + signal.SIGTERM:
            raise


def _drain(handle: DeploymentHandle) -> None:
    with suppress(RayError, RayServeException, TimeoutError):
        handle.broadcast("end_sessions").results(timeout_s=CONNECT_TIMEOUT_S)
    serve.delete(NAME, _blocking=False)  # Its own wait gives up after a minute.
    while NAME in serve.status().applications:
        time.sleep(POLL_S)

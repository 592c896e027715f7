"""Builds the Serve application: what a replica reserves, and how many requests Ray may give it."""

import math
import os
from dataclasses import replace
from typing import Any

import ray
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt
from ray import serve

from auricle.cluster import proxy
from auricle.cluster.link import LINK_BYTES
from auricle.cluster.replica import Replica, share_of_node
from auricle.engine.capacity import capacity_of
from auricle.engine.planner import make_plan
from auricle.errors import SetupError
from auricle.models.checkpoint import Checkpoint
from auricle.models.registry import default_model, read_spec
from auricle.server.errors import RETRY_AFTER_S
from auricle.server.settings import Listener, Settings
from auricle.sizes import MiB

NAME = "auricle"
# The app logs its own requests.
LOGGING = {"log_level": "WARNING", "enable_access_log": False}
# What a Ray worker holds beyond the front process that it hosts.
WORKER_BYTES = 128 * MiB
# Beside each request that the engine runs, others upload, decode or wait in the replica.
REQUESTS_A_SEQUENCE = 4


class Arguments(BaseModel):
    """The `args` of a Serve config."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    settings: Settings
    replica_cores: PositiveFloat = 1
    api_key_variable: str | None = None
    """The environment variable that holds the key, which keeps it out of the config."""
    max_connections: PositiveInt = Listener.max_connections
    shutdown_timeout_s: float = Listener.shutdown_timeout_s


def build(arguments: Arguments) -> serve.Application:
    """The `import_path` of a Serve config. Ray calls it with the environment that its proxies have."""
    for name, value in proxy.ENVIRONMENT.items():
        if os.environ.get(name) != value:
            raise SetupError(f"Ray's proxies would be unguarded; start every node with {name}={value}.")
    if name := arguments.api_key_variable or "":
        if not os.environ.get(name):
            raise SetupError(f"The variable {name} should hold the API key, and is not set.")
        arguments.settings = replace(arguments.settings, api_keys=(os.environ[name],))
    return application(arguments, replicas=1)


def application(arguments: Arguments, replicas: int) -> serve.Application:
    resources: dict[str, Any] = {
        "num_cpus": arguments.replica_cores,
        "num_gpus": int(wants_gpu(arguments.settings)),
        "runtime_env": {"env_vars": proxy.ENVIRONMENT},
    }
    try:
        # One call a worker, since it imports PyTorch.
        planning = ray.remote(max_calls=1, **resources)(_plan).remote(arguments.settings)
        settings, max_requests = ray.get(planning)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, SetupError):
            raise error.cause from None
        raise
    proxy.publish(settings, arguments.max_connections)
    return serve.deployment(
        serve.ingress()(Replica),
        num_replicas=replicas,
        ray_actor_options=resources,
        max_ongoing_requests=max_requests,
        max_queued_requests=max_requests * replicas,
        backpressure_config={"status_code": 429, "retry_after_s": RETRY_AFTER_S},
        graceful_shutdown_timeout_s=arguments.shutdown_timeout_s,
        graceful_shutdown_wait_loop_s=0.2,
        health_check_period_s=2,
        logging_config=LOGGING,
    ).bind(settings)


def wants_gpu(settings: Settings) -> bool:
    device = settings.engine.device
    if device.startswith("cuda:"):
        raise SetupError("Ray gives each replica its GPU; use --device cuda, with CUDA_VISIBLE_DEVICES.")
    return device == "cuda" or (device == "auto" and "GPU" in ray.cluster_resources())


def cores_for(replicas: int, node_cores: list[float]) -> float:
    """The largest equal share with which all the replicas fit, and a whole number if that is one or more."""
    shares = sorted((cores / count for cores in node_cores for count in range(1, replicas + 1)), reverse=True)
    share = shares[replicas - 1]
    return math.floor(share) or math.floor(share * 1000) / 1000


def _plan(settings: Settings) -> tuple[Settings, int]:
    """Runs with a replica's resources. Returns the replicas' settings, and how many requests each holds."""
    from auricle.engine.device import detect_hardware

    options = replace(settings.engine, host_share=share_of_node(), hosting_bytes=WORKER_BYTES)
    hardware = detect_hardware(options.device)
    model = settings.model or default_model(hardware)
    checkpoint = Checkpoint.open(model)
    spec = read_spec(checkpoint, options)
    plan = make_plan(spec, hardware, options, settings.limits)
    running = capacity_of(plan, spec.geometry, settings.limits).concurrent_requests
    max_requests = REQUESTS_A_SEQUENCE * running + settings.max_sessions
    options = replace(options, hosting_bytes=WORKER_BYTES + max_requests * LINK_BYTES)
    # What would fail in every replica fails here, once.
    make_plan(spec, hardware, options, settings.limits)
    if options.load_format != "dummy":
        checkpoint.weight_files()
    return replace(settings, model=model, engine=options), max_requests

"""Applies a Serve config as KubeRay does, but without Ray's dashboard: `python -m ... ADDRESS < CONFIG`."""

import json
import sys
import time

import ray
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema

if __name__ == "__main__":
    config = ServeDeploySchema.model_validate_json(sys.stdin.read())
    ray.init(sys.argv[1], log_to_driver=False)
    serve.start(config.proxy_location, http_options=config.http_options.model_dump())
    client = _get_global_client()
    client.deploy_apps(config)
    while (app := client.get_serve_details()["applications"]["auricle"])["status"] in (
        "NOT_STARTED",
        "DEPLOYING",
    ):
        time.sleep(0.2)
    print(json.dumps(app, default=str))

"""The embedding service as Ray Serve replicas. Each pulls the engine from the remote, and none may build it."""

from collections.abc import Mapping
from typing import Any

from embedding_service import Service
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse

from minilm import DEFAULT_MODEL


class Replica:
    def __init__(self, model: str, remote: str) -> None:
        self._service = Service(model, remote=remote, no_build=True)

    async def __call__(self, request: Request) -> JSONResponse:
        return await self._service.respond(request)


def application(arguments: Mapping[str, str]) -> Any:
    """For `serve run replicas:application remote=URL [replicas=2] [gpus=1] [model=NAME]`. `gpus` is for each."""
    if "remote" not in arguments:
        raise ValueError("give remote=URL, where `python embedding_service.py --push URL` sent the engine")
    deployment = serve.deployment(
        Replica,
        num_replicas=int(arguments.get("replicas", 2)),
        ray_actor_options={"num_gpus": float(arguments.get("gpus", 1))},
        # Ray's default of five would leave the batches nearly empty.
        max_ongoing_requests=512,
    )
    return deployment.bind(arguments.get("model", DEFAULT_MODEL), arguments["remote"])

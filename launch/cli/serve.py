"""The command `serve`."""

from argparse import Namespace
from typing import Any

from latentserve.errors import EngineError
from latentserve.launch.console import Console
from latentserve.launch.nodes.launchers import launcher_at
from latentserve.launch.nodes.place import place_in_job, place_of_node, started_by_torchrun
from latentserve.launch.options import Options, checked_options
from latentserve.launch.supervisor import Supervisor
from latentserve.protocol import DEFAULT_ENDPOINT

from .main import Terminated


def serve(args: Namespace, options: dict[str, Any]) -> None:
    checked = checked_options({"endpoint": DEFAULT_ENDPOINT} | options)
    supervisor = _supervisor(args, checked)
    try:
        supervisor.start(args.model, checked)
        try:
            supervisor.stopped.wait()
        except Terminated:
            supervisor.drain()
            raise
    finally:
        supervisor.stop()
    raise EngineError(supervisor.stop_reason)


def _supervisor(args: Namespace, options: Options) -> Supervisor:
    if started_by_torchrun():
        if args.nnodes > 1 or args.node_rank is not None or args.dist_init_addr:
            raise EngineError("--nnodes, --node-rank and --dist-init-addr are for a start without torchrun")
        place = place_in_job(options)
    elif args.nnodes > 1:
        place = place_of_node(args.nnodes, args.node_rank, args.dist_init_addr, options)
    elif args.node_rank:
        raise EngineError(f"--node-rank {args.node_rank} needs --nnodes")
    else:
        return Supervisor(Console(options))
    return launcher_at(place, Console(options, place.index))

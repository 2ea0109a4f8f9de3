"""The command `serve`."""

import signal
from argparse import Namespace
from types import FrameType
from typing import Any

from latentserve.errors import EngineError
from latentserve.launch.nodes.launchers import launcher_for
from latentserve.launch.nodes.member import member_of_job, member_of_nodes, started_by_torchrun
from latentserve.launch.options import Options, checked_options
from latentserve.launch.signals import wait_interruptibly
from latentserve.launch.supervisor import Supervisor
from latentserve.protocol import DEFAULT_ENDPOINT

from .main import Terminated

USUAL_HTTP_PORT = 8000
HTTP_OPTIONS = {"http_host", "api_key", "served_model_name"}


class _HeldSigterm:
    """Clients are let in before `start` returns. A SIGTERM between the two waits for `release`, so that it drains."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._has_come = False
        self._usual = signal.signal(signal.SIGTERM, self._hold)

    def _hold(self, _signal: int, _frame: FrameType | None) -> None:
        if self._has_come or not self._supervisor.is_announced:
            raise Terminated
        self._has_come = True

    def release(self) -> None:
        signal.signal(signal.SIGTERM, self._usual)
        if self._has_come:
            raise Terminated


def serve(args: Namespace, options: dict[str, Any]) -> None:
    supervisor = _supervisor(args, checked_options({"endpoint": DEFAULT_ENDPOINT} | with_http_port(options)))
    try:
        sigterm = _HeldSigterm(supervisor)
        supervisor.start(args.model)
        try:
            sigterm.release()
            wait_interruptibly(supervisor.stopped)
        except Terminated:
            supervisor.drain()
            supervisor.stop()  # waits for a stop that has begun, whose reason stands
            if not supervisor.has_failed:
                raise
    finally:
        supervisor.stop()
    raise EngineError(supervisor.stop_reason)


def with_http_port(options: dict[str, Any]) -> dict[str, Any]:
    """A command that says how to serve HTTP gets it, on vLLM's port."""
    return {"http_port": USUAL_HTTP_PORT} | options if options.keys() & HTTP_OPTIONS else options


def _supervisor(args: Namespace, options: Options) -> Supervisor:
    if started_by_torchrun():
        if args.nnodes > 1 or args.node_rank is not None or args.dist_init_addr:
            raise EngineError("--nnodes, --node-rank and --dist-init-addr are for a start without torchrun")
        member = member_of_job(options)
    elif args.nnodes > 1:
        member = member_of_nodes(args.nnodes, args.node_rank, args.dist_init_addr, options)
    elif args.node_rank:
        raise EngineError(f"--node-rank {args.node_rank} needs --nnodes")
    else:
        return Supervisor(options)
    return launcher_for(member, options)

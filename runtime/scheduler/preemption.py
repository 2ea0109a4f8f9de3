"""Which running request gives way to another."""

from collections.abc import Iterable, Iterator, Mapping

from .request import Request, Running


def least_deserving(running: Iterable[Running], rows: Mapping[bytes, int]) -> Running:
    """The least urgent; among those, the youngest of the client with the most `rows`. `running` is oldest first.

    Any one request fits the pool, so whichever is left last finishes. A promoted one is left last.
    """

    def expendability(each: Running) -> tuple[bool, int, int]:
        request = each.request
        return not request.is_promoted, request.params.priority, rows[request.client]

    return max(reversed(list(running)), key=expendability)


def victims(newcomer: Request, running: Iterable[Running], rows: Mapping[bytes, int]) -> Iterator[Running]:
    """Those that `newcomer` may preempt, in order: less urgent ones, and equals whose client has the most rows.

    A client keeps as many rows as the newcomer's will have, so two clients never take a row back and forth.
    """
    left = dict(rows)
    fair_share = left.get(newcomer.client, 0) + 1

    def gives_way(each: Running) -> bool:
        request = each.request
        if request.is_promoted or request.params.priority < newcomer.priority:
            return False
        return request.params.priority > newcomer.priority or left[request.client] > fair_share

    candidates = list(running)
    while candidates := list(filter(gives_way, candidates)):
        victim = least_deserving(candidates, left)
        candidates.remove(victim)
        left[victim.request.client] -= 1
        yield victim

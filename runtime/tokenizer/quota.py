"""How much of the queue each client may hold."""

from collections import Counter

from latentserve.errors import RequestError


class Quota:
    """A client may hold `limit`, less half of what the others hold.

    So the total stays under twice the limit, and a flood always leaves room for a client that asks for little.
    """

    def __init__(self, limit: int, unit: str) -> None:
        self._limit = limit
        self._unit = unit
        self._held: Counter[bytes] = Counter()
        self._total = 0

    def check(self, client: bytes, amount: int) -> None:
        if amount > self._limit:
            raise RequestError(f"it needs {amount} {self._unit}, of {self._limit} in all", "too_large", field="request")
        held = self._held[client]
        allowed = max(0, self._limit - (self._total - held + 1) // 2)
        if held + amount > allowed:
            raise RequestError(
                f"it is full; this client holds {held} of the {allowed} {self._unit} that it may have now, "
                f"and asks for {amount} more",
                "busy",
                field="queue",
            )

    def take(self, client: bytes, amount: int) -> None:
        """Raises `RequestError` if there is no room."""
        self.check(client, amount)
        self.add(client, amount)

    def add(self, client: bytes, amount: int) -> None:
        """A negative amount is given back."""
        self._total += amount
        self._held[client] += amount
        if not self._held[client]:
            del self._held[client]

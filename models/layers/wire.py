"""The form in which a gather moves a sublayer's input: one row for each token."""

from torch import Tensor

from latentserve.kernels.act_quant import ActQuant
from latentserve.kernels.norm import Normed

from ..batch import Batch


class Wire:
    """The tokens as they are."""

    act_quant: ActQuant | None = None  # that `pack` wants of the norm
    logits = 0  # the leading columns of a row that are a router's logits, or otherwise decide its choice
    extra_columns = 0  # that a row may have beyond the token's own bytes, in the model's type

    def pack(self, x: Normed, batch: Batch) -> Tensor:
        """This rank's rows."""
        return x.values

    def unpack(self, rows: Tensor, batch: Batch) -> tuple[Normed, Batch]:
        """The sublayer's arguments for the gathered rows."""
        return Normed(rows), batch

    def rows_in(self, room: Tensor, hidden: int) -> Tensor:
        """As many rows as `room` [tokens, hidden and extra columns or more] has, in its memory."""
        return room.view(-1)[: len(room) * (hidden + self.extra_columns)].view(len(room), hidden + self.extra_columns)


PLAIN_WIRE = Wire()

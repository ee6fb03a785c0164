"""Which share of the data a reader takes."""

import dataclasses

from tfshards._base.errors import OptionError, check_int


def checked_offset(stride: int, offset: int | None) -> int:
    """Returns a user's `offset`, which may be left out only if there is one share."""
    if offset is None and check_int("stride", stride, 1) > 1:
        raise OptionError(
            f"stride is {stride:,} and there is no offset, so every host would take the same "
            f"share. Pass each host's own number, from 0 to {stride - 1:,}, as offset."
        )
    return 0 if offset is None else offset


@dataclasses.dataclass(frozen=True)
class Host:
    """One of `stride` readers that share the data. `offset` is its number, from 0."""

    stride: int
    offset: int

    def __post_init__(self) -> None:
        stride = check_int("stride", self.stride, 1)
        object.__setattr__(self, "stride", stride)
        object.__setattr__(self, "offset", check_int("offset", self.offset, 0, stride - 1))

    def share(self, count: int) -> range:
        """Returns this host's part of `range(count)`. The parts differ in size by at most one.

        >>> [Host(3, offset).share(7) for offset in range(3)]
        [range(0, 2), range(2, 4), range(4, 7)]
        """
        return range(count * self.offset // self.stride, count * (self.offset + 1) // self.stride)

    def rows(self, global_batch_size: int, step: int = 0) -> range:
        """Returns this host's rows of a global batch. `step` is used only in the error message."""
        if check_int("global_batch_size", global_batch_size, 1) % self.stride:
            since = f" from step {step:,}" if step else ""
            raise OptionError(
                f"global_batch_size is {global_batch_size:,}{since}, which stride {self.stride:,} "
                "does not divide. Every host must get the same number of rows."
            )
        return self.share(int(global_batch_size))

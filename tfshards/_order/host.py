"""Which share of the data a reader takes."""

import dataclasses

from tfshards._base.errors import OptionError, check_int


@dataclasses.dataclass(frozen=True)
class Host:
    """Reader number `offset` of `stride`."""

    stride: int
    offset: int

    def __post_init__(self) -> None:
        stride = check_int("stride", self.stride, 1)
        object.__setattr__(self, "stride", stride)
        object.__setattr__(self, "offset", check_int("offset", self.offset, 0, stride - 1))

    def share(self, count: int) -> range:
        """Returns this host's part of `count` things, even to within one.

        >>> [Host(3, offset).share(7) for offset in range(3)]
        [range(0, 2), range(2, 4), range(4, 7)]
        """
        return range(count * self.offset // self.stride, count * (self.offset + 1) // self.stride)

    def rows(self, global_batch_size: int, step: int = 0) -> range:
        """Returns this host's rows of the global batches, which have this size from a step on."""
        if check_int("global_batch_size", global_batch_size, 1) % self.stride:
            since = f" from step {step:,}" if step else ""
            raise OptionError(
                f"global_batch_size is {global_batch_size:,}{since}, which stride {self.stride:,} "
                "does not divide. Every host must get the same number of rows."
            )
        return self.share(int(global_batch_size))

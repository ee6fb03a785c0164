"""A plan's order as a simulation: queues of examples, and one turn after another.

It shares only the sizes of the blocks with the real order, which is arithmetic on the step number.
"""

import collections
import itertools
import math
from fractions import Fraction

from tests.support.order import epoch_order, keyed, shuffled
from tfshards._order.timeline import divided

PRIMES = (2, 3, 7, 13, 19, 29, 31, 43, 53, 61)


def lanes_by_rank(lanes):
    """Deals turns to equal parts of the lanes in rotation, and so on within each part."""
    if len(lanes) == 1:
        return lanes
    parts = next(n for n in itertools.count(2) if len(lanes) % n == 0)
    size = len(lanes) // parts
    inner = [lanes_by_rank(lanes[n * size : (n + 1) * size]) for n in range(parts)]
    return [lane for turn in zip(*inner, strict=True) for lane in turn]


class Source:
    def __init__(self, real, lanes, seed):
        self.real, self.lanes, self.seed = real, lanes, seed
        self.mixed = real.blocks.mixed if real.blocks else 0
        count = lanes if real.blocks else 1
        self.queues = [collections.deque() for _ in range(count)]
        self.begun, self.done = [0] * count, [0] * count  # Tokens of a window, and whole windows.
        self.rounds = self.fine_rounds() if real.blocks and real.blocks.fine else self.epochs()
        self.length = self.passed_over = 0

    def epochs(self):
        real, cut = self.real, self.real.blocks
        for epoch in itertools.count():
            if not cut:
                yield [shuffled(range(real.count), keyed(self.seed, real.number, 1, epoch))]
                continue
            sizes = cut.size, cut.mixed * self.lanes, real.number
            yield zip(*epoch_order(real.count, self.lanes, self.seed, epoch, *sizes), strict=True)

    def fine_rounds(self):
        """Yields every lane's next round, which is cut when a lane first needs it."""
        real, cut, lanes = self.real, self.real.blocks, self.lanes
        key, steps = keyed(self.seed, real.number), real.count // lanes
        per_lane = max(steps // cut.size, 1)
        length = steps // per_lane // cut.aligned * cut.aligned
        stagger, left = (
            real.number * 618 % 1000 * length // 1000 * cut.staggered,
            steps - per_lane * length,
        )
        for epoch in itertools.count():
            shift = (keyed(key, 0) + epoch * max(real.count * 618 // 1000, 1)) % real.count
            ring = iter(
                [(shift // cut.aligned * cut.aligned + n) % real.count for n in range(real.count)]
            )
            blocks, gaps = [], []
            for lane in range(1, lanes + 1):
                blocks += [list(itertools.islice(ring, length)) for _ in range(per_lane)]
                room = lane * left // cut.aligned * cut.aligned if lane < lanes else lanes * left
                gaps += itertools.islice(ring, room - len(gaps))
            leftovers = []
            for lane in range(lanes):
                own = gaps[lane * left : (lane + 1) * left]
                whole = max(left - (lane + 1) * left % cut.aligned, 0)
                leftovers.append([own[:whole], own[whole:]])
            blocks = shuffled(blocks, keyed(key, 1, epoch))
            leftovers = shuffled(leftovers, keyed(key, 2, epoch))
            first, mixed, saved = 0, None, None
            while first < per_lane:
                if mixed != self.mixed:
                    mixed, count = self.mixed, max((per_lane - first) // self.mixed, 1)
                    ends = iter(
                        [first + (per_lane - first) * (n + 1) // count for n in range(count)]
                    )
                after, columns = next(ends), []
                for lane in range(lanes):
                    own = blocks[lane::lanes][first:after] + leftovers[lane] * (after == per_lane)
                    draws = [
                        (
                            (2 * keyed(key, 3, lane, block[0]) + n * 0x9E3779B97F4A7C15) % 2**64,
                            example,
                        )
                        for block in own
                        for n, example in enumerate(block)
                    ]
                    columns.append([example for _, example in sorted(draws)])
                if saved is None:
                    saved, columns = [c[:stagger] for c in columns], [c[stagger:] for c in columns]
                if (first := after) == per_lane:
                    columns = [c + tail for c, tail in zip(columns, saved, strict=True)]
                yield columns

    def queue(self, lane, needed=1):
        while len(self.queues[lane]) < needed:
            for queue, examples in zip(self.queues, next(self.rounds), strict=True):
                queue.extend(examples)
        return self.queues[lane]

    def take(self, lane, tokens):
        lane %= len(self.queues)
        start = self.queue(lane)[0] * self.real.window + self.begun[lane]
        self.begun[lane] += tokens
        if self.begun[lane] == self.real.window:
            self.queues[lane].popleft()
            self.begun[lane], self.done[lane] = 0, self.done[lane] + 1
        return start

    @property
    def taken(self):
        return (sum(self.done) * self.real.window + sum(self.begun)) // max(self.length, 1)

    def go_on(self, length, share):
        self.length = length
        for lane, begun in enumerate(self.begun):
            if lost := -begun % length:
                self.passed_over += lost
                self.take(lane, lost)
        while max(self.done) - min(self.done) > 3:
            ends = [[n for n, d in enumerate(self.done) if d == f(self.done)] for f in (min, max)]
            for behind, ahead in zip(*ends, strict=False):
                queue = self.queue(behind, 1 + (place := bool(self.begun[behind])))
                self.queues[ahead].insert(bool(self.begun[ahead]), queue[place])
                del queue[place]
                self.done[behind] += 1
                self.done[ahead] -= 1
        if self.real.blocks:
            wanted = math.ceil(self.real.blocks.mixed_alone * min(2 * share, 1))
            self.mixed = max(self.mixed, wanted)


class Fork:
    """Each lane saves up the left side's share, and goes left whenever it has a whole turn."""

    def __init__(self, weights, lanes, depth=0):
        sides = weights[: len(weights) // 2], weights[len(weights) // 2 :]
        total = sum(weight for _, weight in weights)
        self.share = (sum(weight for _, weight in sides[0]) / total).limit_denominator(2**20)
        self.sides = [s[0][0] if len(s) == 1 else Fork(s, lanes, depth + 1) for s in sides]
        step = math.isqrt(PRIMES[depth] * lanes**2)
        step = next(n for n in itertools.count(step) if math.gcd(n, lanes) == 1)
        turned, whole = sum(source.taken for source, _ in sides[0]), self.share.denominator
        phases = ((lane * step + turned) % lanes for lane in range(lanes))
        self.saved = [Fraction(phase * whole // lanes, whole) for phase in phases]

    def choose(self, lane):
        goes_left, self.saved[lane] = divmod(self.saved[lane] + self.share, 1)
        side = self.sides[1 - goes_left]
        return side.choose(lane) if isinstance(side, Fork) else side

    def shares(self, above=1):
        for side, share in zip(self.sides, (self.share, 1 - self.share), strict=True):
            yield from (
                side.shares(above * share) if isinstance(side, Fork) else [(side, above * share)]
            )


class Simulation:
    """Iterates over a timeline's steps, each as a sorted list of `(source, start, length)`."""

    def __init__(self, timeline):
        lanes, seed = timeline.settings.lanes, timeline.settings.seed
        self.sources = {real.stream: Source(real, lanes, seed) for real in timeline.sources}
        self.changes = {stage.step: stage.change for stage in timeline.stages}
        self.lanes = lanes

    def __iter__(self):
        turns, weights, size, length = itertools.cycle(lanes_by_rank(range(self.lanes))), (), 0, 0
        for step in itertools.count():
            skip = 0
            if change := self.changes.get(step):
                size, skip = change.batch_size or size, change.skip
                if (
                    new := (divided(change.weights or ()) or weights, change.seq_len or length)
                ) != (
                    weights,
                    length,
                ):
                    weights, length = new
                    mixed = [(self.sources[stream], weight) for stream, weight in weights]
                    top = Fork(mixed, self.lanes) if mixed[1:] else None
                    for source, share in top.shares() if top else [(mixed[0][0], 1)]:
                        source.go_on(length, share)
            rows = []
            for lane in itertools.islice(turns, size * (skip + 1)):
                source = top.choose(lane) if top else mixed[0][0]
                rows.append((source.real.number, source.take(lane, length), length))
            yield sorted(rows[-size:])

"""The training order as plain loops over Python integers."""


def keyed(key, *numbers):
    for number in numbers:
        key = (key + (number + 1) * 0x9E3779B97F4A7C15) % 2**64
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        key = (key ^ key >> 27) * 0x94D049BB133111EB % 2**64
        key = (key ^ key >> 31) >> 1
    return key


def shuffled(items, key):
    """Swap-or-not, as swaps in a list. Returns where each position goes."""
    size = len(items)
    holds = list(range(size))
    for number in range(32):
        round_key = keyed(key, number)
        for low in range(size):
            high = (round_key - low) % size
            if low < high and keyed(round_key, high) % 2:
                holds[low], holds[high] = holds[high], holds[low]
    goes = {position: place for place, position in enumerate(holds)}
    return [items[goes[position]] for position in range(size)]


def epoch_order(count, batch_size, seed, epoch, block_size, mixed_blocks=512, stream=0):
    """Returns the example numbers of each step's global batch."""
    key, steps = keyed(seed, stream), count // batch_size
    shift = keyed(key, 0) + epoch * max(count * 618 // 1000, 1)
    ring = [(shift + number) % count for number in range(count)]
    per_slot = max(steps // block_size, 1)
    length, blocks, leftovers = steps // per_slot, [], []
    for slot in range(batch_size):
        stretch = ring[slot * steps : (slot + 1) * steps]
        blocks += [stretch[n * length : (n + 1) * length] for n in range(per_slot)]
        leftovers.append(stretch[per_slot * length :])
    blocks = shuffled(blocks, keyed(key, 1, epoch))
    leftovers = shuffled(leftovers, keyed(key, 2, epoch))
    rounds = max(per_slot // -(-mixed_blocks // batch_size), 1)
    columns = []
    for slot in range(batch_size):
        mine, column = blocks[slot::batch_size], []
        for part in range(rounds):
            chosen = mine[per_slot * part // rounds : per_slot * (part + 1) // rounds]
            pool = [example for block in chosen for example in block]
            pool += leftovers[slot] if part == rounds - 1 else []
            first = epoch * steps + len(column)
            draws = [keyed(keyed(key, 3), slot, first + n) for n in range(len(pool))]
            column += [example for _, example in sorted(zip(draws, pool, strict=True))]
        columns.append(column)
    return [list(batch) for batch in zip(*columns, strict=True)]

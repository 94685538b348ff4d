"""What each stage means, row by row, and random plans to compare with it.

A plan is a list of `(method, *args)`. `build` makes the Pipe; `meaning` gives every rank's outputs
with plain lists and loops. The two share nothing but the permutation.
"""

import itertools
import json

import torch

import shardpipe as sp
from shardpipe.index.hashing import combine, extend
from shardpipe.index.permutation import permute

WINDOW = 5


def leaves(value):
    if isinstance(value, dict):
        return leaves(value["id"])
    return (
        [x for item in value for x in leaves(item)] if isinstance(value, list | tuple) else [value]
    )


def shift(value):
    return type(value)(map(shift, value)) if isinstance(value, list | tuple) else value + 1000


def keep(value):
    return sum(leaves(value)) % 3 != 1


def copies(value):
    return [value] * (sum(leaves(value)) % 3)


def lazy_copies(value):
    yield from copies(value)


def build(plan, rank=0, world_size=1):
    (source, n), *stages = plan
    pipe = {
        "arange": lambda: sp.arange(n),
        "from_sequence": lambda: sp.from_sequence(list(range(n))),
        "from_arrays": lambda: sp.from_arrays(torch.arange(n, dtype=torch.int32)),
        "from_iterable": lambda: sp.from_iterable(range(n)),
    }[source]()
    for name, *args in stages:
        if name == "shuffle":
            pipe = pipe.shuffle(seed=args[0], buffer_size=WINDOW)
        elif name == "shard":
            pipe = pipe.sharding_filter(rank=rank, world_size=world_size, uneven=args[0])
        elif name == "global_batch":
            pipe = pipe.batch(global_size=args[0], drop_last=args[1])
        elif name == "slice":
            pipe = pipe[slice(*args)]
        elif name in ("concat", "zip"):
            pipe = getattr(pipe, name)(build(args[0], rank, world_size))
        elif name == "prefetch":
            pipe = pipe.prefetch(args[0], threads=args[1])
        else:
            pipe = getattr(pipe, name)(*args)
    return pipe


def is_streamed(plan):
    names = {"from_iterable", "filter", "flatmap", "unbatch"}
    return any(s[0] in names or (s[0] in ("concat", "zip") and is_streamed(s[1])) for s in plan)


def _count(plan, name):
    inner = sum(_count(s[1], name) for s in plan if s[0] in ("concat", "zip"))
    return inner + sum(stage[0] == name for stage in plan)


def _permuted(rows, key):
    return [rows[i] for i in permute(torch.arange(len(rows)), len(rows), key).tolist()]


def _chunks(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _batches(ranks, size, drop_last, even):
    batches = [_chunks(rows, size) for rows in ranks]
    if drop_last:
        batches = [[batch for batch in own if len(batch) == size] for own in batches]
        return [own[: min(map(len, batches))] for own in batches] if even else batches
    steps = max(map(len, batches))
    if even and min(map(len, ranks)) >= steps:
        for own in batches:
            while len(own) < steps:  # take a last step's row from the latest batch that has two
                donor = max(i for i, batch in enumerate(own) if len(batch) > 1)
                own.insert(donor + 1, [own[donor].pop()])
    return batches


def meaning(plan, world_size=1, epoch=0):
    """The outputs of each rank."""
    *before, (name, *args) = plan
    if not before:
        return [list(range(args[0])) for _ in range(world_size)]
    if name == "cycle":
        rounds = [meaning(before, world_size, epoch * args[0] + i) for i in range(args[0])]
        return [[row for ranks in rounds for row in ranks[rank]] for rank in range(world_size)]
    ranks = meaning(before, world_size, epoch)
    if name == "shard":
        end = len(ranks[0]) - (len(ranks[0]) % world_size if args[0] == "drop" else 0)
        return [rows[rank:end:world_size] for rank, rows in enumerate(ranks)]
    if name in ("batch", "global_batch"):
        strict = any(stage[0] == "shard" and stage[1] != "allow" for stage in before)
        size = args[0] // (world_size if name == "global_batch" else 1)
        return _batches(ranks, size, args[1], strict and not is_streamed(before))
    if name in ("concat", "zip"):
        pairs = zip(ranks, meaning(args[0], world_size, epoch), strict=True)
        return [a + b if name == "concat" else list(zip(a, b, strict=False)) for a, b in pairs]

    def shuffled(rows):
        key = combine(args[0], _count(before, "shuffle"), epoch)
        if not is_streamed(before):
            return _permuted(rows, key)
        windows = enumerate(_chunks(rows, WINDOW))
        return [row for i, window in windows for row in _permuted(window, extend(key, i))]

    stage = {
        "shuffle": shuffled,
        "header": lambda rows: rows[: args[0]],
        "skip": lambda rows: rows[args[0] :],
        "slice": lambda rows: rows[slice(*args)],
        "map": lambda rows: [args[0](row) for row in rows],
        "filter": lambda rows: [row for row in rows if args[0](row)],
        "flatmap": lambda rows: [item for row in rows for item in args[0](row)],
        "unbatch": lambda rows: [item for row in rows for item in row],
        "prefetch": lambda rows: rows,
    }[name]
    return [stage(rows) for rows in ranks]


def random_plan(rng, *, streams, shard=None, depth=0):
    """A source and up to five stages, with a rank filter among them if `shard` gives its policy."""
    sources = ["arange", "from_sequence", "from_arrays", *["from_iterable"] * streams]
    plan = [(rng.choice(sources), rng.choice([0, 1, 2, 7, 12, 13, 23, 24, 30]))]
    count = rng.randrange(5 if depth == 0 else 3)
    shard_at = rng.randint(0, count) if shard else None
    for number in range(count + 1):
        if number == shard_at:
            plan.append(("shard", *shard))
        if number < count:
            joins = depth == 0 and (shard_at is None or number < shard_at)
            plan += _random_stages(rng, plan, streams, joins)
    return plan


def _random_stages(rng, plan, streams, joins):
    start = rng.choice([None, 0, 1, 4])
    choices = [
        [("shuffle", rng.randrange(10**6))],
        [("map", shift)],
        [("batch", rng.randint(1, 4), rng.random() < 0.3)],
        [("batch", rng.randint(2, 4), False)],
        [("header", rng.randrange(20))],
        [("skip", rng.randrange(5))],
        [("slice", start, rng.choice([None, 9, 50]), rng.randint(1, 3))],
        [("cycle", rng.randint(0, 3))],
        [("prefetch", rng.choice([None, 1, 5]), rng.randint(1, 3))],
    ]
    if not is_streamed(plan):
        choices.append(
            [("slice", rng.choice([None, -5]), rng.choice([None, -2]), rng.choice([1, -2]))]
        )
    if streams:
        choices += [[("filter", keep)], [("flatmap", rng.choice([copies, lazy_copies]))]]
        choices.append([("batch", 3, False), ("unbatch",)])
    if joins:
        choices += [
            [(name, random_plan(rng, streams=streams, depth=1))] for name in ("concat", "zip")
        ]
    return rng.choice(choices)


def saved(pipe):
    """The state, as it comes back from a JSON file."""
    return json.loads(json.dumps(pipe.state_dict()))


def assert_resumes(make, same=lambda output: output):
    """Over two epochs, a new pipe goes on from every position as the unbroken one does."""
    pipe, epochs, stops = make(), [], []
    for epoch in range(2):
        stops.append((epoch, 0, saved(pipe)))
        epochs.append([])
        for output in pipe:
            epochs[-1].append(same(output))
            stops.append((epoch, len(epochs[-1]), saved(pipe)))
    epochs.append(list(map(same, pipe)))
    for epoch, step, state in stops:
        again = make()
        again.load_state_dict(state)
        assert saved(again) == state
        # Stopping once more shows that a resumed pass saves as well as a fresh one.
        first = list(map(same, itertools.islice(again, 1)))
        if first:
            again, state = make(), saved(again)
            again.load_state_dict(state)
            first += map(same, again)
        assert first == epochs[epoch][step:], (epoch, step, state)
        assert list(map(same, again)) == epochs[epoch + 1]
    return epochs

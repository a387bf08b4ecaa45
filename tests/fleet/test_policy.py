import pytest

from slime_router.fleet.policy import Claim, Decision, Place, Room, Snapshot, WorkerLoad, decide, place_in_line
from slime_router.fleet.residency import Residency, blocks_of

A, B = Place("a", None), Place("b", None)
IDLE = [WorkerLoad("a", 0), WorkerLoad("b", 0)]
EMPTY, FULL = Room(1000, 0, 0, 300), Room(1000, 700, 400, 300)


def decided(workers=IDLE, room=EMPTY, claim=None, turn=0, policy="rollout_aware", **snapshot):
    return decide(policy, Snapshot(workers, turn, lambda place: room, **snapshot), claim or Claim())


@pytest.mark.parametrize(
    ("given", "decision"),
    [
        # From cold: nothing is known of turns, paces or caches.
        ({}, Decision(A)),
        ({"turn": 1}, Decision(B)),
        ({"room": FULL}, Decision(A)),
        ({"claim": Claim(cached_at=B)}, Decision(B)),
        ({"claim": Claim(cached_at=Place("gone", None))}, Decision(A)),
        # Once rollouts are seen to go on.
        ({"returning": 0.5}, Decision(A)),
        ({"returning": 0.5, "room": FULL}, Decision(A, waits=True)),
        ({"returning": 0.5, "room": FULL._replace(needed=100)}, Decision(A)),
        ({"returning": 0.5, "room": FULL._replace(running=100)}, Decision(A)),
        ({"returning": 0.5, "room": FULL._replace(limit=0)}, Decision(A)),
        ({"returning": 0.5, "room": FULL, "policy": "cache_aware"}, Decision(A)),
        ({"returning": 0.5, "others_wait": True}, Decision(A, waits=True)),
        ({"returning": 0.5, "room": FULL, "others_wait": True, "claim": Claim("", B, B)}, Decision(B)),
        ({"returning": 0.5, "room": FULL, "claim": Claim("", None, Place("gone", None))}, Decision(A, waits=True)),
    ],
)
def test_who_waits(given, decision):
    assert decided(**given) == decision


@pytest.mark.parametrize(
    ("holder", "other", "room", "place"),
    [
        (WorkerLoad("a", 8), WorkerLoad("b", 0), EMPTY, A),
        (WorkerLoad("a", 9), WorkerLoad("b", 0), EMPTY, B),
        (WorkerLoad("a", 9), WorkerLoad("b", 0), FULL, A),
        (WorkerLoad("a", 4, capacity=4), WorkerLoad("b", 3, capacity=4), EMPTY, B),
        (WorkerLoad("a", 4, capacity=4), WorkerLoad("b", 4, capacity=4), EMPTY, A),
        (WorkerLoad("a", 1, pace=0.02), WorkerLoad("b", 1, pace=0.01), EMPTY, A),
        (WorkerLoad("a", 1, pace=0.04), WorkerLoad("b", 1, pace=0.01), EMPTY, B),
    ],
)
def test_when_a_resident_moves(holder, other, room, place):
    assert decided([holder, other], room, Claim("", A, A), returning=0.5) == Decision(place)


@pytest.mark.parametrize(
    ("by_rank", "cached_on", "rank"), [([3, 0], None, 1), ([3, 0], 0, 0), ([9, 0], 0, 1), ([0, 3], 5, 0)]
)
def test_which_rank(by_rank, cached_on, rank):
    claim = Claim(cached_at=Place("a", cached_on))
    assert decided([WorkerLoad("a", 3, by_rank=by_rank)], claim=claim).place.rank == rank


def test_those_that_have_begun_go_first():
    line = [(900, False), (100, True), (500, True), (100, False)]
    assert sorted(range(4), key=lambda arrival: place_in_line(*line[arrival], arrival)) == [2, 1, 0, 3]


@pytest.mark.parametrize(("siblings_length", "stays"), [(0, 2), (400, 2), (900, 1)])
def test_the_rollout_that_will_be_shortest_is_set_aside(siblings_length, stays):
    residency = Residency()
    for rollout, prompt, length in ((3, b"task", siblings_length), (1, b"task", 300), (2, b"else", 500)):
        resident = residency.move_in(rollout, blocks_of(prompt), A, stays=True)
        resident.cache.update(resident, length, +1, now=0)
        residency.end_turn(resident, length, now=0)
    residency.evict(3)
    residency.set_aside(A, most=600, returning=1)
    assert [rollout for rollout in (1, 2) if residency.find(rollout)[0]] == [stays]

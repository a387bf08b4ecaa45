import random

import pytest

from radix.turn import pack_ids
from slime_router.fleet.capacity import ENOUGH_TURNS, Evidence, Recency, distance_bound, distance_over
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


def learnt(stated, *turns):
    """Each turn is its distance, and whether its last turn was still cached."""
    evidence = Evidence().after_reply(cached=1, is_continuing=False)
    for tokens, was_kept in turns:
        evidence = evidence.after_hit(stated, tokens) if was_kept else evidence.after_miss(stated, tokens, 10)
    return evidence.capacity(stated)


@pytest.mark.parametrize("stated", [0, 250, 1000, 4000])
def test_the_capacity_moves_to_where_turns_begin_to_be_evicted(stated):
    distances = random.Random(0).choices(range(100, 3000), k=2000)
    assert learnt(stated, *((tokens, tokens < 1000) for tokens in distances)) == pytest.approx(1000, rel=0.05)


@pytest.mark.parametrize(
    ("stated", "turns", "capacity"),
    [
        (1000, [(900, True), (1100, False)], 1000),
        (0, [(5000, True)], 0),
        (1000, [(20, False)] * 40, 0),
    ],
    ids=["as stated", "no limit is known", "it keeps too little to wait for"],
)
def test_evidence_that_sets_no_new_limit(stated, turns, capacity):
    assert learnt(stated, *turns) == capacity


def test_nothing_waits_for_a_worker_that_never_finds_anything_cached():
    evidence = Evidence()
    for _ in range(ENOUGH_TURNS):
        assert evidence.capacity(1000) == 1000
        evidence = evidence.after_reply(0, is_continuing=True).after_miss(1000, 500, 10)
    assert (evidence.capacity(1000), evidence.after_reply(5, is_continuing=True).capacity(1000)) == (0, 1000)


def test_a_distance_counts_what_was_used_since_and_a_shared_prompt_once():
    recency, prompt = Recency(), blocks_of(pack_ids([7] * 100))
    for rollout, length in ((1, 900), (2, 300), (3, 150), (4, 170), (3, 180)):
        recency.use(rollout, prompt, length - 10, length, "v")
    test = recency.test_for(2, parents_prompt=290, page=1)
    assert (distance_over(test.since), test.least_cached) == (100 + 200 + 70 + 80, 195)
    assert distance_bound(test.since) == 3 * 100 + 200 + 70 + 80
    assert recency.test_for(2, parents_prompt=100, page=1) is None, "it goes on from another turn"
    assert recency.test_for(2, parents_prompt=290, page=128) is None, "a page's rounding would look like an eviction"

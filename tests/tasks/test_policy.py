"""The shard policy, without Ray."""

import random

import pytest

from tasks.cluster.policy import STRIKES, Policy, Sizing


def play(policy, workers, seed, killers=(), faults=0.0):
    """Workers take turns at random. Returns the finished ranges, and the items blamed."""
    chance, now, finished, blamed = random.Random(seed), 0.0, [], []
    while policy.remaining:
        now, worker = now + 1, chance.randrange(workers)
        assert now < 1e6
        while policy.assign(worker, workers, now):
            pass
        if not (held := policy.holds(worker)):
            continue
        if any(shard.start <= item < shard.stop for shard in held for item in killers):
            blamed += [item for item in [policy.crash(worker)] if item is not None]
        elif chance.random() < faults:
            chance.choice([policy.release, lambda w, now=now: policy.retry(w, now - 99)])(worker)
        else:
            count = chance.randint(1, len(held[0])) if faults else len(held[0])
            finished.append(policy.finish(worker, count, count / 10))
    return finished, blamed


@pytest.mark.parametrize("seed", range(40))
def test_each_item_is_finished_once_or_blamed_and_only_killers_are_blamed(seed):
    chance = random.Random(seed)
    total = chance.randint(1, 2000)
    groups = sorted(chance.sample(range(total), total // 50)) if seed % 2 else None
    sizing = Sizing(4, 256, chance.choice([1, 8]), reads_ahead=seed % 3 > 0, groups=groups)
    killers = set(chance.choices(range(total), k=3))
    finished, blamed = play(Policy(total, sizing), chance.randint(1, 9), seed, killers, 0.1)
    assert sorted(blamed) == sorted(killers)
    assert sorted([*blamed, *(item for part in finished for item in part)]) == list(range(total))


def test_shards_end_with_row_groups_unless_there_are_too_few():
    groups = list(range(100, 600, 100))
    finished, _ = play(Policy(600, Sizing(4, 4096, reads_ahead=True, groups=groups)), 2, 0)
    assert {part.start for part in finished} <= {0, *groups}
    finished, _ = play(Policy(600, Sizing(4, 4096, reads_ahead=True, groups=[])), 3, 0)
    assert [len(part) for part in finished] == [200] * 3


def test_a_death_blames_an_item_only_after_it_has_run_alone_three_times():
    policy, deaths = Policy(1, Sizing()), 1
    while policy.assign("a", 1, 0) and policy.crash("a") is None:
        deaths += 1
    assert (deaths, policy.remaining) == (1 + STRIKES, 0)


def test_a_storage_error_waits_longer_each_time():
    policy, now, pauses = Policy(1, Sizing()), 0, []
    for _ in range(4):
        before = now
        while not policy.assign("a", 1, now):
            now += 1
        pauses.append(now - before)
        policy.retry("a", now)
    assert pauses == [0, 1, 3, 7]


@pytest.mark.parametrize(
    ("images", "capacity", "wanted"), [(14_000_000, 0, 467), (1000, 0, 1), (1000, 8, 8), (40, 8, 2)]
)
def test_the_backlog_sets_the_demand_before_any_node_has_joined(images, capacity, wanted):
    sizing = Sizing(64, 4096, smallest=32, per_worker=30_000)
    assert Policy(images, sizing).workers_wanted(capacity, 0) == wanted


def deaths_until_hopeless(total, workers, killers):
    """In rounds, in each of which every worker finishes or dies. None if the work ends."""
    policy, rounds = Policy(total, Sizing(4, 4096, reads_ahead=True)), 0
    while policy.remaining and not policy.is_hopeless:
        for worker in [*range(workers)] * 2:
            policy.assign(worker, workers, 0)
        firsts = {worker: held[0] for worker in range(workers) if (held := policy.holds(worker))}
        dying = [w for w, s in firsts.items() if any(map(killers, range(s.start, s.stop)))]
        for worker, shard in firsts.items():
            policy.crash(worker) if worker in dying else policy.finish(worker, len(shard), 1)
        rounds += bool(dying)
    return rounds if policy.is_hopeless else None


@pytest.mark.parametrize("workers", [1, 2, 16])
def test_workers_that_always_die_are_given_up_and_a_few_killers_are_not(workers):
    assert deaths_until_hopeless(1000, workers, lambda item: item >= 4) <= 5
    assert deaths_until_hopeless(1000, workers, lambda item: 8 <= item < 11) is None
    assert deaths_until_hopeless(100_000, workers, lambda item: 8 <= item < 14) is None

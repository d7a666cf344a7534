import asyncio

from inference.embedded import cohorts
from inference.embedded.request import Request


async def test_a_cohort_starts_complete_and_in_order_or_after_its_timeout(monkeypatch):
    monkeypatch.setattr(cohorts, "TIMEOUT_SECONDS", 0)
    started = []
    gate = cohorts.CohortGate(lambda *requests: started.append([each.seed for each in requests]))
    for seed, cohort in [(3, "a/3"), (1, "a/3"), (9, ""), (5, "b/3"), (2, "a/3")]:
        gate.submit(Request([0], None, 1, seed=seed), cohort)
    assert started == [[9], [1, 2, 3]]
    while len(started) < 3:
        await asyncio.sleep(0.01)
    gate.submit(Request([0], None, 1, seed=4), "b/3")
    assert started[2:] == [[5], [4]]

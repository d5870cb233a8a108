import asyncio

import pytest
from fakes import in_loop

from dtrain.cluster import private


@pytest.mark.parametrize("turns", [1, 2, 3, 4])
@in_loop
async def test_worker_that_closes_during_a_heartbeat_logs_no_error(turns, monkeypatch):
    errors = []
    monkeypatch.setattr("distributed.worker.logger.exception", errors.append)
    async with private._Scheduler(protocol="inproc://", dashboard=False) as scheduler:
        worker = await private._Worker(scheduler.address, protocol="inproc://", nthreads=1)
        await asyncio.sleep(0.05)
        answer = scheduler.handlers["heartbeat_worker"]

        async def answer_late(**beat):
            await asyncio.sleep(0.1)
            return answer(**beat)

        scheduler.handlers["heartbeat_worker"] = answer_late
        worker.rpc.remove(scheduler.address)  # so that the heartbeat has to connect first
        beat = asyncio.create_task(worker.heartbeat())
        for _ in range(turns):
            await asyncio.sleep(0)
        await worker.close()
        await beat
    assert (worker.status.name, errors) == ("closed", [])

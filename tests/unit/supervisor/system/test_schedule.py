"""When refreshes happen."""

import asyncio

from devwarden.supervisor.system.schedule import Schedule


def test_requests_share_a_refresh_and_now_waits_for_one_that_began_after_it():
    async def run():
        schedule, changes, seen = Schedule(), [], []

        async def refresh():
            while True:
                await schedule.wait()
                seen.append(list(changes))

        async def change(what):
            changes.append(what)
            schedule.soon()
            await schedule.now()
            assert what in seen[-1]

        refreshing = asyncio.create_task(refresh())
        await asyncio.gather(change("a"), change("b"))
        await change("c")
        refreshing.cancel()
        return seen

    assert asyncio.run(run()) == [["a", "b"], ["a", "b", "c"]]

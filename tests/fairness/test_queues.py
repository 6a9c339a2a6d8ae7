import asyncio
import threading

import pytest

from bulkhead.errors import BusyError
from bulkhead.fairness.executor import FairExecutor
from bulkhead.fairness.memory import MemoryBudget
from bulkhead.fairness.queue import FairLock, FairQueue
from bulkhead.fairness.tenant import Tenant, user_name


def test_keys_take_turns_and_so_do_the_users_of_each():
    queue = FairQueue()
    for key, user, item in ["ax1", "ax2", "ay3", "az4", "bx5", "bx6"]:
        queue.push((key, user), item)
    assert "".join(queue.pop() for _ in range(6)) == "153642" and not queue


def test_a_lock_goes_round_and_survives_cancelled_waiters():
    async def scenario():
        lock, order = FairLock(), []

        async def take(name):
            async with lock.turn(name[0]):
                order.append(name)
                await asyncio.sleep(0)
                if name == "a1":
                    tasks["a2"].cancel()

        tasks = {name: asyncio.create_task(take(name)) for name in ("a1", "a2", "a3", "a4", "b1")}
        await asyncio.wait_for(asyncio.gather(*tasks.values(), return_exceptions=True), 10)
        return order

    assert asyncio.run(scenario()) == ["a1", "b1", "a3", "a4"]


def test_a_full_executor_refuses_the_tenant_that_filled_it():
    executor, started, gate, order = FairExecutor(threads=1, capacity=4), threading.Event(), threading.Event(), []
    executor.submit(Tenant("a"), lambda: started.set() or gate.wait())
    started.wait()
    try:
        flood = [executor.submit(Tenant("a"), lambda index=index: order.append(index)) for index in range(4)]
        with pytest.raises(BusyError):
            executor.submit(Tenant("a"), list)
        executor.submit(Tenant("b"), lambda: order.append("b"))
        assert isinstance(flood[3].exception(0), BusyError)
    finally:
        gate.set()
        executor.close()
    assert order == [0, "b", 1, 2]


def test_a_panic_reaches_its_future():
    class PanicException(BaseException):
        pass

    def panic():
        raise PanicException

    assert isinstance(FairExecutor(1, 1).submit(Tenant(), panic).exception(10), PanicException)


def test_any_value_names_a_user():
    assert user_name(17) == user_name("17") != user_name("18")
    assert user_name(None) == user_name("") == "" and len(user_name("\ud800" * 99999)) == 24


def test_slow_jobs_of_one_key_leave_threads_to_other_users_and_keys():
    executor, gate = FairExecutor(threads=8, capacity=100, leaves_room=True), threading.Event()
    try:
        slow = [executor.submit(Tenant("a", "slow"), gate.wait) for _ in range(20)]
        assert executor.submit(Tenant("a", "quick"), lambda: "served").result(10) == "served"
        slow += [executor.submit(Tenant("a", f"invented {number}"), gate.wait) for number in range(20)]
        assert executor.submit(Tenant("b"), lambda: "served").result(10) == "served"
    finally:
        gate.set()
    assert all(each.result(10) for each in slow)


def test_memory_is_refused_only_to_those_that_hold_more_than_their_part():
    budget, large = MemoryBudget(256 << 20), 30 << 20

    def taken(tenants):
        for count, tenant in enumerate(tenants):
            try:
                budget.take(tenant, large)
            except BusyError:
                return count

    assert taken([Tenant("a", "greedy")] * 9) == 3
    assert taken([Tenant("a", "neighbour")]) is None
    assert taken(Tenant("a", f"invented {number}") for number in range(9)) == 1
    assert taken([Tenant("b")]) is None
    budget.take(Tenant("a", "greedy"), 1000)

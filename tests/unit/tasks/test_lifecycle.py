import asyncio
from itertools import product

import pytest

from tests.support.async_tests import run_in_event_loop, run_ready_callbacks
from topology.tasks.lifecycle import IllegalTransitionError, TaskLifecycle, TaskState

CREATED, RESTORING, RUNNING, CLOSING, CLOSED = TaskState
LEGAL_TRANSITIONS = [
    (CREATED, RESTORING),
    (RESTORING, RUNNING),
    (RESTORING, CLOSING),
    (RUNNING, CLOSING),
    *((state, CLOSED) for state in (CREATED, RESTORING, RUNNING, CLOSING)),
]
ILLEGAL_TRANSITIONS = [pair for pair in product(TaskState, repeat=2) if pair not in LEGAL_TRANSITIONS]


def create_lifecycle(state):
    lifecycle = TaskLifecycle("orders[0]")
    for next_state in (RESTORING, RUNNING, CLOSING, CLOSED):
        if lifecycle.state is not state:
            lifecycle.transition_to(next_state)
    return lifecycle


@pytest.mark.parametrize(("state", "next_state"), LEGAL_TRANSITIONS)
def test_legal_transition_changes_state(state, next_state):
    lifecycle = create_lifecycle(state)
    lifecycle.transition_to(next_state)
    assert lifecycle.state is next_state


@pytest.mark.parametrize(("state", "next_state"), ILLEGAL_TRANSITIONS)
def test_illegal_transition_raises_and_keeps_state(state, next_state):
    lifecycle = create_lifecycle(state)
    with pytest.raises(IllegalTransitionError, match=rf"orders\[0\] cannot go from {state.name} to {next_state.name}"):
        lifecycle.transition_to(next_state)
    assert lifecycle.state is state


def test_predicates_follow_state():
    assert [state for state in TaskState if create_lifecycle(state).accepts_work] == [RESTORING, RUNNING]
    assert [state for state in TaskState if create_lifecycle(state).is_closed] == [CLOSED]


@run_in_event_loop
async def test_wait_until_closed_returns_only_when_closed():
    lifecycle = create_lifecycle(RUNNING)
    waiter = asyncio.create_task(lifecycle.wait_until_closed())
    for state in (CLOSING, CLOSED):
        lifecycle.transition_to(state)
        await run_ready_callbacks()
        assert waiter.done() == (state is CLOSED)

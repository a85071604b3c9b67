"""The state table, driven through random histories and judged by a plain reading of every record."""

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from properties.seeded import seeded

from perdure.core import states
from perdure.core.tree import Tree
from perdure.storage.records import Outcome, Task, Wait

MOVES = ["create"] * 4 + ["advance"] * 4 + ["finish", "wait", "signal", "abort", "crash", "stall"]
HISTORIES = st.lists(
    st.tuples(st.sampled_from(MOVES), st.integers(0, 30), st.integers(0, 30)), min_size=20, max_size=70
)


def pick(choices, number):
    return choices[number % len(choices)]


class World:
    """Does with the table what the scheduler does, and checks each change."""

    def __init__(self):
        self.tree = Tree()
        self.records = {}

    def live(self, status=None):
        return [task for task in self.records.values() if task.status != "terminal" and status in (None, task.status)]

    def below(self, owner):
        """Found without the tree's indexes."""
        children = [task for task in self.live() if task.owner == owner.id and task.tie != "background"]
        return [each for child in children for each in (child, *self.below(child))]

    def put(self, *tasks):
        for task in tasks:
            if before := self.records.get(task.id):
                assert before.status != "terminal"
                assert task.status == before.status or task.status in states.MOVES[before.status]
                assert (task.owner, task.tie) == (before.owner, before.tie)
                assert before.outcome in (None, task.outcome)
                assert task.marked or not before.marked
            assert (task.outcome is not None) == (task.status in ("completing", "terminal"))
            assert (task.wait is not None) == (task.status == "waiting")
            self.records[task.id] = task
            self.tree.put(task)
            if task.status == "terminal":
                assert not self.below(task)
                if owner := self.tree.tasks.get(task.owner):
                    self.put(states.child_ended(owner))

    def check(self):
        assert self.tree.tasks == {task.id: task for task in self.live()}
        for task in self.live():
            assert list(self.tree.subtree(task))[1:] == self.below(task)
            if task.marked or (task.outcome and task.outcome.status != "completed"):
                assert all(each.marked or each.outcome for each in self.below(task))
            if task.marked or task.outcome:
                assert states.phase(task, self.tree, 0) != "run"
        assert sum(task.lane is not None and task.status == "running" for task in self.live() if not task.marked) <= 1

    def create(self, a, b):
        owner = pick([None, *(task.id for task in self.live("running") * 3 if not task.marked)], a)
        tie, lane = pick(["spawned", "called", "spawned", "background"], b), None if owner or b % 2 else "lane"
        kind = "unsafe" if b > 20 else "safe"
        self.put(Task(f"t{len(self.records) + 1}", kind, "pending", 0, owner=owner, tie=tie, lane=lane))

    def advance(self, a, b=0):
        if ready := [(task, phase) for task in self.live() if (phase := states.phase(task, self.tree, 0))]:
            task, phase = pick(ready, a)
            if phase == "stop":
                self.conclude(task, Outcome("aborted"))
            else:
                self.put(states.start(task) if phase == "run" else states.settle(task))
        return bool(ready)

    def conclude(self, task, outcome):
        untouched = [child for child in self.tree.children(task.id) if child.tie == "spawned"]
        concluded, marks = states.conclude(task, outcome, self.tree)
        self.put(*marks, concluded)
        assert all(each.marked or each.outcome for each in self.tree.children(task.id) if each.tie == "called")
        if outcome.status == "completed":
            assert [self.records[child.id] for child in untouched] == untouched

    def finish(self, a, b):
        if running := self.live("running"):
            self.conclude(pick(running, a), Outcome(pick(["completed", "failed"], b)))

    def wait(self, a, b):
        if running := self.live("running"):
            task = pick(running, a)
            wait = Wait(deadline=0) if b % 3 == 0 else Wait(signals=("go",), eager=b % 3 == 1)
            self.put(states.block(task, Wait(children=True) if b > 15 and self.below(task) else wait, 0))

    def signal(self, a, b):
        if waiting := self.live("waiting"):
            self.put(states.signalled(pick(waiting, a), "go"))

    def stall(self, a, b):
        if pending := [task for task in self.live("pending") if not task.lane]:
            self.put(states.stall(pick(pending, a), "no code", 0))

    def abort(self, a, b):
        if live := self.live():
            root = pick(live, a)
            expected = {task.id for task in (root, *self.below(root)) if not task.marked and not task.outcome}
            marks = states.mark([root], self.tree)
            assert {task.id for task in marks} == expected
            self.put(*marks)
            assert states.mark([self.records[root.id]], self.tree) == []

    def crash(self, a=0, b=0):
        before = self.live()
        self.tree = Tree(before)
        self.put(*states.recover(self.tree, lambda task: task.kind == "safe", 5))
        for task in before:
            now = self.records[task.id]
            # The count starts afresh for the clean-up of a task that this recovery aborts.
            assert now.restarts == (0 if now.marked != task.marked else task.restarts + (task.status == "running"))
            if task.kind == "unsafe" and not task.outcome:
                assert all(each.marked or each.outcome for each in self.below(task))
        assert not self.live("running") and not self.live("stalled")


def after(history):
    world = World()
    for move, a, b in history:
        getattr(world, move)(a, b)
        world.check()
    return world


@seeded()
@given(HISTORIES)
def test_every_history_keeps_the_rules_and_ends_once_its_signals_come(history):
    world = after(history)
    world.crash()
    for _ in range(4 * len(world.records)):
        world.put(*(states.signalled(task, "go") for task in world.live()))
        if not world.advance(0):
            world.finish(0, 0)
        world.check()
    assert world.live() == []


@seeded(100)
@given(HISTORIES)
def test_second_crash_before_anything_runs_changes_nothing(history):
    world = after(history)
    world.crash()
    once = dict(world.records)
    world.crash()
    assert world.records == once


@seeded(100)
@given(HISTORIES)
def test_work_is_at_rest_exactly_when_nothing_runs_or_is_ready_to(history):
    world = after(history)
    for root in world.live():
        below = [root, *world.below(root)]
        cleaning = [task for task in below if task.marked and world.below(task)]
        stirring = any(
            task.status == "running" or states.phase(task, world.tree, 0) for task in below if task not in cleaning
        )
        assert states.at_rest([root], world.tree) == (not stirring)


@seeded(100)
@given(HISTORIES)
def test_giving_a_task_up_stops_all_that_is_below_it(history):
    world = after(history)
    for task in world.live("pending")[:1]:
        world.put(*states.give_up(replace(task, restarts=5), world.tree))
        world.check()
        assert (world.records[task.id].marked, world.records[task.id].restarts) == ("restart_limit", 0)

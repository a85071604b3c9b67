"""What must be true, written from the guarantees alone. It reads stored records as plain JSON."""

import math
from collections import Counter

import msgspec

from .conversations import Conversations, inputs_in, text_of
from .expiry import Expiry
from .notices import Notices
from .plans import EXPIRING, IDEMPOTENT, UNSAFE, WITHOUT_EFFECT
from .records import is_notice, is_undo, status_of
from .retention import Retention
from .undoing import Undoing


class Model:
    def __init__(self, gated, delivers, now):
        self.faults = []
        self.nodes = []
        self.gated, self.delivers, self.now = gated, delivers, now
        # The outside world.
        self.effects = Counter()
        self.entries = Counter()
        self.keys = {}
        self.verdicts = Counter()
        self.first_times = {}
        self.due = {}
        # What the host has tried, and what it has been told.
        self.tried = set()
        self.stored = {}
        self.refused = set()
        self.decisions = {}
        self.signals = {}
        self.aborted = set()
        self.results = {}
        self.counted = set()
        # What code has been given. A power cut may take back what came after the last sync.
        self.seen = {}
        # The store, as its commits tell it.
        self.tasks = {}
        self.task_of = {}
        self.node_of = {}
        self._live = {}
        # For each commit, its entries and the records that it replaced.
        self._history = []
        self.seqs = {}
        self._intents = {}
        self.conversations = Conversations(self)
        self.notices = Notices(self)
        self.expiry = Expiry(self)
        self.undoing = Undoing(self)
        self.retention = Retention(self)

    def fault(self, text):
        self.faults.append(text)

    def expect(self, holds, text):
        if not holds:
            self.fault(text)

    def live(self):
        return list(self._live.values())

    def unfinished(self):
        """A schedule may wait for ever."""
        return [task for task in self._live.values() if task["kind"] != "perdure.schedule"]

    def below(self, id):
        """The live foreground work that a task owns."""
        return [task for task in self._live.values() if task.get("owner") == id and task.get("tie") != "background"]

    def subtree(self, id):
        """What an abort reaches, which an undo below is not."""
        children = [child for child in self.below(id) if not is_undo(child)]
        return [self.tasks[id], *(task for child in children for task in self.subtree(child["id"]))]

    # The store

    def committed(self, batch):
        self.seqs.update((entry.seq, entry) for entry in batch.entries)
        self._history.append((batch.entries, {id: self.tasks.get(id) for id in batch.tasks}))
        self.conversations.appended(batch)
        changed = [msgspec.json.decode(row.body) for row in batch.tasks.values()]
        changes = [(self.tasks.get(task["id"], {}), task) for task in changed]
        for task in changed:
            id, before = task["id"], self.tasks.get(task["id"])
            self._put(task)
            if _intent(task) != _intent(before or {}):
                self._intents[id] = len(self._history)
            if before is None:
                node = self.node_of[id] = _node_of(task, batch)
                self.expect(self.task_of.setdefault(node, id) == id or node is None, f"node {node} got a second task")
                self.conversations.created(task)
                continue
            self.expect(before["status"] != "terminal", f"{id} changed after its end")
            self.expect(before.get("owner") == task.get("owner"), f"{id} changed its owner")
            self.expect(not before.get("marked") or task.get("marked"), f"{id} lost its mark")
            self.expect(status_of(before) in (None, status_of(task)), f"{id} changed its outcome")
        for task in changed:
            self.expect(status_of(task) != "faulted", f"{task['id']} faulted: {task.get('outcome')}")
            for child in self.below(task["id"]) if "outcome" in task or task.get("marked") else ():
                self.expect(task["status"] != "terminal", f"{task['id']} ended before its child {child['id']}")
                unwanted = status_of(task) != "completed" or child.get("tie") == "called"
                may_go_on = not unwanted or is_undo(child)
                self.expect(may_go_on or _is_stopping(child), f"{child['id']} goes on under a stopped owner")
        self.expiry.committed(changes)
        if self.delivers:
            self.notices.committed(changes)

    def _put(self, task):
        self.tasks[task["id"]] = self._live[task["id"]] = task
        if task["status"] == "terminal":
            del self._live[task["id"]]

    def lost_power(self, commits_left):
        while len(self._history) > commits_left:
            entries, replaced = self._history.pop()
            for entry in entries:
                del self.seqs[entry.seq]
            self.conversations.lost(entries, [id for id, before in replaced.items() if before is None])
            for id, before in replaced.items():
                if before is not None:
                    self._put(before)
                else:
                    del self.tasks[id]
                    self._live.pop(id, None)
                    self.task_of.pop(self.node_of.pop(id), None)
        self.seen = {what: seen for what, seen in self.seen.items() if seen[1] <= commits_left}
        # An intent that was lost gives way to the one before it, which is among the commits that are left.
        self._intents = {id: min(place, commits_left) for id, place in self._intents.items()}

    def check_acknowledged(self):
        self.conversations.check_acknowledged()
        for node, id in self.stored.items():
            self.expect(self.node_of.get(id, -1) in (node, None), f"node {node} was acknowledged as {id}, and is lost")
        for node, outcome in self.results.items():
            self.expect(status_of(self.tasks.get(self.stored[node], {})) == outcome, f"node {node} lost its result")
        for id in self.aborted:
            stopping = id in self.tasks and all(map(_is_stopping, self.subtree(id)))
            self.expect(stopping, f"the abort of {id} was acknowledged, and some of its work goes on")

    # What the application sees

    def entered(self, node, ctx, life):
        id, task = node.id, self.tasks.get(ctx.task_id)
        self.entries[id] += 1
        self.expect(task and self.node_of[ctx.task_id] == id, f"node {id} started before it was stored")
        self.expect(not (task and _is_stopping(task)), f"node {id} started after its abort")
        # A call with a timeout is started in an asyncio task of its own, which gets here a turn of the loop later.
        self.expect(not life.closing or node.name == "timed", f"{node.name} node {id} started during a close")
        if node.name not in WITHOUT_EFFECT:
            self.check_intent(ctx.task_id, life)
        if node.name in UNSAFE:
            self.expect(self.entries[id] <= 1 + self.verdicts[id], f"unsafe node {id} ran again")
        if node.name in IDEMPOTENT:
            key = ctx.idempotency_key
            self.expect(key and self.keys.setdefault(id, key) == key, f"node {id} has another idempotency key")
        if node.name in EXPIRING or (node.approval and self.gated):
            approved = ("approve", id) in self.tried and self.decisions.get(id) != "deny"
            self.expect(approved, f"node {id} ran without approval")

    def check_intent(self, id, life):
        self.expect(self._intents.get(id, math.inf) <= life.disk.synced, f"{id} started before its intent was synced")

    def effect(self, node, key):
        if node.name in IDEMPOTENT and ("effect", key) in self.tried:
            return
        self.tried.add(("effect", key))
        self.effects[node.id] += 1
        self.expect(self.effects[node.id] == 1, f"node {node.id} repeated its effect")

    def saw(self, what, value):
        self.expect(self.seen.setdefault(what, (value, len(self._history)))[0] == value, f"{what} changed on a rerun")

    def got_result(self, node, result):
        task = self.tasks.get(result.task_id, {})
        self.expect(task.get("status") == "terminal", f"the result of node {node.id} came before its commit")
        self.expect(result.is_error or result.value == f"r{node.id}", f"node {node.id} gave another's result")
        self.saw(f"the result of node {node.id}", result.text)

    def got_answer(self, node, result):
        task = self.tasks.get(self.task_of.get(node.id), {})
        self.expect(task.get("status") == "terminal", f"the answer of subagent {node.id} came before its commit")
        self.expect(result.reason or result.text == f"r{node.id}", f"subagent {node.id} gave another's answer")
        self.saw(f"the answer of subagent {node.id}", (result.reason, result.text))

    def got_signal(self, key, value):
        self.saw(f"signal {key}", value)
        self.expect(value is None or ("signal", key, value) in self.tried, f"signal {key} was never sent")
        self.expect(self.signals.get(key, value) == value, f"signal {key} was acknowledged, and is lost")

    def requested(self, request):
        """Returns the node of the run that asks, or None for a tick."""
        shape, due = [], []
        for message in request.messages:
            self.expect(all(getattr(block, "text", True) for block in message.content), "a request has an empty block")
            shape.append(message.call_id if message.role == "tool" else message.role)
            if message.role != "tool":
                due += [message.role, *(call.id for call in getattr(message, "tool_calls", ()))]
        has_start = shape[0] == "user" or self.conversations.may_lack_its_start(request.conversation_id)
        self.expect(shape == due and has_start, f"a request is invalid: {shape}")
        self.conversations.check_request(request)
        lane = [task for task in self._live.values() if task.get("lane") == request.conversation_id]
        begun = [task for task in lane if task["kind"] == "perdure.run" and "checkpoint" in task]
        self.expect(len(begun) == 1, f"a request came while {len(begun)} runs of its conversation had begun")
        if not begun:
            return None
        self.retention.check_request(request, begun[0])
        return None if (id := self.node_of[begun[0]["id"]]) is None else self.nodes[id]

    def published(self, event):
        if event.type == "entry":
            self.expect(event.entry.seq in self.seqs, "an entry was published before its commit")
        elif event.type in ("tool_end", "run_end") and (id := getattr(event, "task_id", None) or _run_id(event)):
            ended = self.tasks.get(id, {}).get("status") == "terminal"
            self.expect(ended, f"{event.type} of {id} was published before its commit")

    # The end, once nothing is live

    def check_end(self, counts, transcripts):
        """`transcripts` are those that no prune or erasure has changed."""
        self.check_acknowledged()
        self.notices.check_end()
        self.expiry.check_end()
        self.expect(all(n == 1 for n in counts.values()), f"a transaction applied twice: {counts}")
        self.expect(self.counted <= counts.keys(), "a transaction was acknowledged, and is lost")
        own = {id: self.conversations.own_part(id, messages) for id, messages in transcripts.items()}
        texts = Counter(message.text for messages in own.values() for message in messages)
        self.undoing.check_end([message for id in own for message in transcripts[id] if message.role == "tool"])
        for node in self.nodes:
            task = self.tasks.get(self.task_of.get(node.id) or self.stored.get(node.id))
            if task is None:
                self.expect(not self.effects[node.id], f"node {node.id} had an effect, and left no record")
            elif node.name == "run":
                self._check_run(node, task, texts)
            else:
                self._check_report(node, task["outcome"], counts)
        for messages in (transcripts[id] for id in own if own[id]):
            calls = [call.id for message in messages if message.role == "assistant" for call in message.tool_calls]
            results = [message.call_id for message in messages if message.role == "tool"]
            self.expect(calls == results, f"the calls {calls} have the results {results}")

    def _check_run(self, node, task, texts):
        end, said = task["outcome"].get("result", {}), texts[text_of(node.id)]
        reason = end.get("reason")
        self.expect(node.id not in self.refused, f"input {node.id} was refused, and stored")
        stopped = "owner" in task or ("abort", task["id"]) in self.tried
        allowed = (None, "restart_limit", *(["aborted", "withdrawn"] if stopped else []))
        self.expect(reason in allowed, f"run {node.id} ended with {task['outcome']}")
        if "joined" in end:
            joined = self.tasks[end["joined"]]
            self.expect(("steer", node.id) in self.tried, f"input {node.id} joined a run, and was no steer")
            self.expect(joined["conversation"] == task["conversation"], f"steer {node.id} joined a stranger")
        if not self.retention.is_whole(task["conversation"]):
            return
        inputs = {"withdrawn": [0], "restart_limit": [0, 1]}.get(reason, [1])
        self.expect(said in inputs, f"input {node.id} is in its transcript {said} times")
        answers = 0 if "joined" in end else 1
        self.expect(reason or texts[f"r{node.id}"] == answers, f"run {node.id} is done, without {answers} answer")

    def _check_report(self, node, outcome, counts):
        """What was said of a call is what happened."""
        id, error = node.id, outcome.get("error") or ""
        if outcome["status"] == "completed":
            self.expect(self.effects[id] or node.name in WITHOUT_EFFECT, f"node {id} completed without its effect")
            due = {f"{id}.{place}" for place, (what, _) in enumerate(node.steps) if what == "transaction"}
            self.expect(self.verdicts[id] or due <= counts.keys(), f"node {id} completed without its transaction")
        elif self.effects[id]:
            told = "effect is unknown" in error or (node.fails and "Planned" in error)
            self.expect(told, f"node {id} had its effect, and was reported as {error!r}")
        if node.name == "question" and outcome["status"] == "completed":
            self.expect(("answer", id) in self.tried, f"question {id} has an answer that nobody gave")
        if node.name == "safe":
            self.expect("was interrupted" not in error, f"safe node {id} was not run again")


def _intent(task):
    """Which start of a call a record announces, if any."""
    checkpoint = task.get("checkpoint", {}) if task.get("kind") == "perdure.tool" else {}
    return checkpoint.get("reruns", 0) if checkpoint.get("phase") == "started" else None


def _is_stopping(task):
    return "outcome" in task or "marked" in task


def _run_id(event):
    return getattr(event, "run_id", None)


def _node_of(task, batch):
    """The node that a new task is for. An input that was withdrawn in its first commit no longer says."""
    input = task.get("input")
    if task["kind"] == "job":
        return input if isinstance(input, int) else input["node"]
    if task["kind"] == "perdure.run":
        if task.get("key"):
            return int(task["key"])
        if "content" in input:
            return next(iter(inputs_in(input["content"][0]["text"])), None)
    if task["kind"] != "perdure.tool" or is_notice(task) or is_undo(task):
        return None
    if input["type"] == "nested":
        return input["call"]["arguments"]["node"]
    (reply,) = [msgspec.json.decode(entry.body) for entry in batch.entries if entry.seq == input["assistant"]]
    return next(block["arguments"]["node"] for block in reply["content"] if block.get("id") == input["call_id"])

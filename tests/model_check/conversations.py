"""What must be true of transcripts, forks, handoffs and schedules. Like the rest of the model, it reads plain JSON."""

import math
from collections import defaultdict

import msgspec

from .plans import AGENTS, heir
from .records import result_of

TICK_SECONDS = 300
CRON = "*/5 * * * *"
_FIRST = 0x20000


def text_of(node_id):
    """An input is one character, so that a summary that reads in parts can't split it."""
    return chr(_FIRST + node_id)


def inputs_in(text):
    return [ord(character) - _FIRST for character in text if ord(character) >= _FIRST]


def inputs_among(messages):
    return inputs_in("".join(message.text for message in messages if message.role == "user"))


class Conversations:
    def __init__(self, model):
        self._model = model
        # By conversation and then by `seq`, the inputs that have become entries.
        self._inputs = defaultdict(dict)
        # In the same way, the tasks of the handoffs that have succeeded.
        self._handoffs = defaultdict(dict)
        # By fork, each ancestor and the last of its entries that counts.
        self._lineage = {}
        # By subagent's conversation, the one at the top. None below a task that has no conversation.
        self._tops = {}
        # The forks that were made at an entry, and not at the end.
        self.midway = set()
        # The messages that each acknowledged fork began with.
        self.inherited = {}
        # By the text that they submit: the schedules that the host was told of, and all that were stored.
        self.acknowledged = {}
        self._schedules = {}
        self._ticks = defaultdict(list)
        self._text_of_tick = {}

    def inputs(self, conversation):
        parts = [*self._lineage.get(conversation, ()), (conversation, math.inf)]
        return [node for id, upto in parts for seq, node in self._inputs[id].items() if seq <= upto]

    def line(self, conversation):
        return [conversation, *(id for id, _ in self._lineage.get(conversation, ()))]

    def top(self, conversation):
        return self._tops.get(conversation) or conversation

    def may_lack_its_start(self, id):
        """A fork at an entry has only the history that pruning has left, and perhaps not the summary of the rest."""
        return not (self.midway.isdisjoint(self.line(id)) or self._model.retention.is_whole(id))

    def _pruned_inputs(self, id):
        pruned, line = self._model.retention.pruned_entries, self.line(id) if self.may_lack_its_start(id) else ()
        return {node for each in line for seq, node in self._inputs[each].items() if seq in pruned}

    def appended(self, batch):
        for id, body in batch.conversations.items():
            self._lineage[id] = msgspec.json.decode(body).get("lineage", ())
        for entry in batch.entries:
            body = msgspec.json.decode(entry.body) if entry.kind == "message" else {}
            if body.get("role") == "user":
                for node in inputs_in(body["content"][0]["text"]):
                    self._inputs[entry.conversation][entry.seq] = node
            elif body.get("name") == "handoff" and not body.get("is_error"):
                self._handoffs[entry.conversation][entry.seq] = body["task_id"]

    def created(self, task):
        expect, input = self._model.expect, task.get("input")
        if task["kind"] == "perdure.run" and "owner" in task:
            above = self._model.tasks[task["owner"]].get("conversation")
            self._tops[task["conversation"]] = self._tops.get(above, above)
        if task["kind"] == "perdure.schedule":
            text = input["content"][0]["text"]
            expect(self._schedules.setdefault(text, task) is task, f"{text} has a second schedule")
        elif task["kind"] == "perdure.run" and (text := _text(input)) in self._schedules:
            schedule = self._model.tasks[self._schedules[text]["id"]]
            earlier = self._ticks[text]
            if "cron" in self._schedules[text]["input"]:
                last = max([schedule["created_at"], *earlier])
                expect(_slot(task["created_at"]) > _slot(last), f"{text} fired early, or twice for one tick")
            else:
                expect(not earlier, f"{text} fired twice")
                expect(task["created_at"] >= self._model.due[text], f"{text} fired early")
            self._ticks[text].append(task["created_at"])
            self._text_of_tick[task["id"]] = text

    def lost(self, entries, created):
        for entry in entries:
            self._inputs[entry.conversation].pop(entry.seq, None)
            self._handoffs[entry.conversation].pop(entry.seq, None)
        for id in created:
            if text := self._text_of_tick.pop(id, None):
                self._ticks[text].pop()
        self._schedules = {text: task for text, task in self._schedules.items() if task["id"] not in created}

    def check_acknowledged(self):
        for text, id in self.acknowledged.items():
            self._model.expect(self._schedules.get(text, {}).get("id") == id, f"{text} was acknowledged, and is lost")

    def check_request(self, request):
        """Steers, summaries, forks and prunes lose no input, repeat none, and keep their order."""
        model, id = self._model, request.conversation_id
        both = inputs_among(request.messages), self.inputs(id)
        doubtful = model.retention.doubtful | self._pruned_inputs(id)
        shown, stored = ([node for node in nodes if node not in doubtful] for nodes in both)
        model.expect(shown == stored, f"a request has the inputs {shown}, and its conversation {stored}")
        if handoffs := list(self._handoffs[id].values()):
            agent = heir(model.node_of[handoffs[-1]])
            run = model.tasks[model.tasks[handoffs[-1]]["owner"]]
            # A run whose winding up is itself given up, after more crashes, ends without a look at its results.
            is_lost = run.get("restarts") and result_of(run).get("reason") and "handoff" not in result_of(run)
            model.expect(
                is_lost or request.instructions == agent, f"{id} was handed to {agent}, and another agent has it"
            )
        elif not self._lineage[id]:
            model.expect(request.instructions == AGENTS[0], f"{id} has another agent, with no handoff")

    def forked(self, id, messages, source, least):
        """`least` is how many inputs the fork must have, if it is of the whole history."""
        if self._model.retention.is_whole(id):
            is_same = _begins(messages, source) and inputs_among(messages) == self.inputs(id)
            self._model.expect(is_same, f"fork {id} differs")
        self._model.expect(len(self.inputs(id)) >= least, f"fork {id} lacks inputs")
        self.inherited[id] = messages

    def own_part(self, id, messages):
        """What was said in a conversation itself. A fork's first run gives the calls that it inherited results."""
        inherited = self.inherited.get(id, [])
        self._model.expect(_begins(inherited, messages), f"the history of fork {id} has changed")
        return _said(messages)[len(_said(inherited)) :]

    def check_ticks(self, now):
        """Once all is at rest, each schedule has fired for its last tick."""
        for text, first in self._schedules.items():
            task = self._model.tasks[first["id"]]
            if "outcome" not in task and "cron" in first["input"]:
                last = max([task["created_at"], *self._ticks[text]])
                self._model.expect(_slot(last) == _slot(now), f"{text} has missed a tick")
            elif task.get("outcome", {}).get("status") == "completed":
                self._model.expect(len(self._ticks[text]) == 1, f"{text} has ended without firing")

    @property
    def handoffs(self):
        return sum(map(len, self._handoffs.values()))

    @property
    def ticks(self):
        return len(self._text_of_tick)


def _text(input):
    return input["content"][0]["text"] if "content" in input else ""


def _slot(time):
    return time // TICK_SECONDS


def _said(messages):
    return [message for message in messages if message.role != "tool"]


def _begins(messages, source):
    """A fork in the middle of a turn lacks the results that came later, wherever their calls stand."""
    said = _said(messages)
    return said == _said(source)[: len(said)] and all(message in source for message in messages)

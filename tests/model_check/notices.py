"""What must be true of delivery, as seen from the commits and from a bridge that drops repeated keys."""

from .records import RUN, is_notice, number, phase_of, result_of, status_of


class Notices:
    def __init__(self, model):
        self._model = model
        # By what it tells of, the key of each notice that was sent.
        self._keys = {}
        self.arrived = set()

    def committed(self, changes):
        """A notice is owed from the very commit that stores what it tells of."""
        model = self._model
        posted = {task["input"]["about"] for before, task in changes if not before and is_notice(task)}
        for before, task in changes:
            id, end = task["id"], result_of(task)
            if task["kind"] == RUN and task["status"] == "terminal":
                is_owed = "owner" not in task and "joined" not in end and end.get("reason") != "withdrawn"
                model.expect((id in posted) == is_owed, f"run {id} ended with a notice too few or too many")
            elif phase_of(task) in ("approval", "held") and phase_of(task) != phase_of(before):
                model.expect(id in posted, f"{id} waits for a person, who is owed no notice")

    def sent(self, task, notice, key):
        model, id, input = self._model, task["id"], task["input"]
        top = self._addressee(task)
        queue = [number(other["id"]) for other in model.live() if is_notice(other) and self._addressee(other) == top]
        model.expect(number(id) == min(queue), f"notice {id} went out of turn")
        model.expect(self._keys.setdefault(_subject(task), key) == key, f"notice {id} would arrive twice")
        model.expect(notice.conversation_id == top, f"notice {id} went to a stranger")
        if notice.kind == "approval":
            model.expect(notice.approval.task_id == input["about"], f"notice {id} tells of another call")
            return
        run, node, result = model.tasks[input["about"]], model.node_of[input["about"]], notice.result
        # An input that was given up before its turn came has had no run.
        end = result_of(run)
        is_true = (result.run_id, result.reason) == (run["id"] if "index" in end else None, end.get("reason"))
        model.expect(is_true and top == self._addressee(run), f"notice {id} tells of another run")
        if result.status == "done" and not model.retention.may_be_erased(run["conversation"]):
            model.expect(result.text in (f"r{node}", "noted"), f"notice {id} has the answer {result.text!r}")

    def _addressee(self, task):
        return self._model.conversations.top(task.get("conversation"))

    def check_end(self):
        model = self._model
        for task in filter(is_notice, model.tasks.values()):
            id, code = task["id"], result_of(task).get("code")
            if status_of(task) == "completed":
                model.expect(self._keys.get(_subject(task)) in self.arrived, f"notice {id} ended, and never arrived")
            elif code == "dropped":
                model.expect(task["input"]["kind"] == "approval", f"the answer in notice {id} was dropped")
            else:
                model.expect(code == "restart_limit" or ("abort", id) in model.tried, f"notice {id} gave up: {code}")


def _subject(notice):
    return notice["input"]["about"], notice["input"].get("signal")

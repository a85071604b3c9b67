"""The request ids and keys of pruned tasks, remembered in 20 bytes each so that a repeat of one runs nothing.

Those of a conversation are spread over a few documents, each a row of fixed records: digest, task number and end time.
A schedule leaves a second record, with a digest of its moment in the place of the number.
"""

import hashlib
import struct

from perdure.storage.records import Task, task_id, task_number

# The kind of the stand-in that a spent key finds.
PRUNED = "perdure.pruned"
PREFIX = "keys/"

_RECORD = struct.Struct(">8sQI")
_DOCUMENTS = 16
# No task's number has this bit.
_MOMENT = 1 << 63


def pruned_scope(conversation: str | None) -> str:
    """Holds what is remembered of the pruned past of a conversation, or of the store's own tasks."""
    return f"p:{conversation or ''}"


def name_for(key: str) -> str:
    return f"{PREFIX}{_digest(key)[0] % _DOCUMENTS:x}"


def record(key: str, task: str, ended_at: float) -> bytes:
    return _packed(key, task_number(task), ended_at)


def moment_record(key: str, moment: float | None, ended_at: float) -> bytes:
    """That the schedule with this key was for this moment, or for no single one. It goes beside the key's record."""
    return _packed(f"{key}\0", _moment_number(moment), ended_at)


def had_moment(body: bytes, key: str, moment: float) -> bool | None:
    """Whether a pruned schedule with this key was for this moment. None if none has left a record of its moment."""
    digest = _digest(f"{key}\0")
    return digest + _moment_number(moment).to_bytes(8) in body if digest in body else None


def find(body: bytes, conversation: str | None, key: str) -> Task | None:
    """A stand-in for the task that had this key."""
    if (place := body.find(_digest(key))) < 0:
        return None
    _, number, ended_at = _RECORD.unpack_from(body, place)
    return Task(task_id(number), PRUNED, "terminal", ended_at, conversation=conversation, key=key)


def since(body: bytes, cutoff: float) -> bytes:
    """The records of the tasks that ended at this time or later."""
    return b"".join(_RECORD.pack(*fields) for fields in _RECORD.iter_unpack(body) if fields[2] >= cutoff)


def count(size_bytes: int) -> int:
    return size_bytes // _RECORD.size


def keys_in(body: bytes) -> int:
    return sum(number < _MOMENT for _, number, _ in _RECORD.iter_unpack(body))


def _packed(key: str, number: int, ended_at: float) -> bytes:
    return _RECORD.pack(_digest(key), number, min(max(0, int(ended_at)), 2**32 - 1))


def _moment_number(moment: float | None) -> int:
    return _MOMENT | int.from_bytes(_digest(repr(moment)))


def _digest(key: str) -> bytes:
    return hashlib.blake2b(key.encode(), digest_size=8).digest()

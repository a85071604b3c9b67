"""Plain `def` tools on real threads, which move only while the loop waits for them, so that a seed still replays."""

import queue
import threading


class Threads:
    def __init__(self, life):
        self._life = life
        self._paused = queue.SimpleQueue()
        self._gates = {}
        # Not their number, since one that an earlier test left may end at any time.
        self._others = set(threading.enumerate())

    def act(self, action):
        """On a tool's thread: do something, with a pause on each side, unless the process dies first."""
        if not self._pause():
            return None
        result = action()
        self._pause()
        return result

    def _pause(self):
        gate = threading.Event()
        self._paused.put((threading.current_thread(), gate))
        gate.wait()
        return not self._life.dead

    def adopt(self):
        """After each step on the loop: wait for a thread that it started to pause, and give that a driver."""
        while set(threading.enumerate()).difference(self._others, self._gates):
            thread, self._gates[thread] = self._paused.get(timeout=30)
            self._life.start(self._drive(thread))

    async def _drive(self, thread):
        life = self._life
        await life.dawdle()
        if life.random.random() < 0.1:
            # Longer than an abort or a close waits for it.
            await life.clock.sleep(8)
        self._gates[thread].set()
        _, self._gates[thread] = self._paused.get(timeout=30)
        await life.dawdle()
        self._finish(thread)

    def _finish(self, thread):
        self._gates.pop(thread).set()
        thread.join()

    def end(self):
        for thread in list(self._gates):
            self._finish(thread)

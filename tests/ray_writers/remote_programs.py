"""What the tests run in Ray's processes. Run as a file, it is a learner or an actor."""

import itertools
import os
import pickle
import signal
import sys
import time

import isolated_ray
import ray
from stateful.actor_programs import numbered

import jaxreplay


class Actor:
    """It keeps a writer between calls."""

    def __init__(self, writer):
        self.writer, self.sent = writer, 0

    def add(self, numbers, width=3):
        for number in numbers:
            self.writer.add(numbered(number, width=width))
            self.sent += 1

    def add_until_refused(self, width=3, pause=0):
        """Returns how many calls have returned, and the error of the next."""
        try:
            for number in itertools.count():
                self.add([number], width)
                time.sleep(pause)
        except RuntimeError as error:
            return self.sent, str(error)

    def num_sent(self):
        return self.sent

    def close(self):
        self.writer.close()

    def run(self, function):
        return function(self)


def die_on_the_first_attempt(writer, folder):
    is_first = not (folder / "tried").exists()
    (folder / "tried").touch()
    with writer:
        for number in range(5):
            writer.add(numbered(number + 100 * (not is_first)))
        if is_first:
            while not (folder / "arrived").exists():
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)


def driver(ending):
    writer = pickle.load(sys.stdin.buffer)
    Actor(writer).add(range(500))
    if ending != "exits":
        time.sleep(1)
        ray.shutdown()
        writer.add(numbered(500))
    if ending == "shuts Ray down and closes":
        writer.close()


def learner():
    buffer = jaxreplay.Buffer(100)
    replay = jaxreplay.Stateful(buffer, buffer.init(numbered(0)))
    print(pickle.dumps(jaxreplay.ray.writer(replay, 0)).hex(), flush=True)
    replay.sample(1, timeout=120)
    print("sampled", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    if not isolated_ray.is_isolated():
        sys.exit(isolated_ray.HOW)
    ray.init(isolated_ray.ADDRESS, _node_ip_address=isolated_ray.HEAD_IP, log_to_driver=False)
    learner() if sys.argv[1] == "learns" else driver(sys.argv[1])

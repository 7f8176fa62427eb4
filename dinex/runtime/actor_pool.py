"""Keep idle persistent actors between stages."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dinex.runtime.environment import CPU_MODEL_ENVIRONMENT

# A concurrency group, in which an actor answers status requests while it runs a task.
STATUS_GROUP = "status"


class PersistentActorPool:
    """Its actors reserve no CPU, since the one driver that uses them divides the cores itself."""

    def __init__(self) -> None:
        self._idle_actors: list[Any] = []
        self._lock = threading.Lock()

    @contextmanager
    def acquire_actor(self, actor_class: type) -> Iterator[Any]:
        """Yield an idle actor, or a new one of `actor_class`. It is killed if the block raises."""
        import ray

        with self._lock:
            actor: Any = self._idle_actors.pop() if self._idle_actors else None
        if actor is None:
            options: dict[str, Any] = {
                "num_cpus": 0,
                "concurrency_groups": {STATUS_GROUP: 1},
                "runtime_env": {"env_vars": CPU_MODEL_ENVIRONMENT},
            }
            actor = ray.remote(**options)(actor_class).remote()
        try:
            yield actor
        except GeneratorExit:
            # The consumer needs no more shards, and the actor has no task.
            self._release_actor(actor)
            raise
        except BaseException:
            ray.kill(actor)
            raise
        self._release_actor(actor)

    def terminate_idle_actors(self) -> None:
        """Free their memory for a stage that starts its own workers."""
        import ray

        with self._lock:
            while self._idle_actors:
                ray.kill(self._idle_actors.pop())

    def _release_actor(self, actor: Any) -> None:
        actor.release_memory.remote()
        with self._lock:
            self._idle_actors.append(actor)

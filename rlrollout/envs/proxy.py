"""`env.kind: proxy` has no tasks to train on. Its held-out ones, if it has any, are played as a dataset's are."""

import asyncio

from rlrollout.envs.dataset import DatasetEnvironment
from rlrollout.envs.tasks import TaskSets, prompt_key, read_tasks


class ProxyEnvironment(DatasetEnvironment):
    def require_room_for_groups(self) -> None:
        return None

    async def read_tasks(self) -> TaskSets:
        env = self.config.env
        if not (env.eval_path and self.config.eval.tasks):
            return TaskSets([], [])
        tasks = await asyncio.to_thread(read_tasks, "env.eval_path", env.eval_path, env)
        return TaskSets([], sorted(tasks, key=prompt_key))

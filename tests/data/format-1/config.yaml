run: {dir: run, steps: 2}
model: {name: ./model, dtype: float32}
env: {path: tasks.jsonl, reward: 'reward.py:score'}
rollout: {group_size: 4, groups_per_step: 2, max_new_tokens: 4}

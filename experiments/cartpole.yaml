# PPO learns to balance Gymnasium's pole, in a few seconds. An episode succeeds at a return of 475.
run:
  steps: 100

env:
  kind: gymnasium
  name: CartPole-v1

rollout:
  env_steps: 256

learner:
  epochs: 20
  schedule: linear

control:
  gamma: 0.98
  gae_lambda: 0.8

checkpoint:
  every: 0

eval:
  every: 0

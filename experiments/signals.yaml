# Two agents with a policy each agree on a code: a guide that sees the goal, and a walker that sees only its signal.
run:
  steps: 40

env:
  kind: gymnasium
  target: scripted/signals.py:Signals

learner:
  lr: 3e-3

control:
  policies: separate
  gamma: 0.9

eval:
  every: 20
  tasks: 100

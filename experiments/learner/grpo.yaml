# GRPO with a KL penalty to the starting model.
loss: grpo
kl_coef: 0.04

"""PPO on CartPole in Stable-Baselines3 or RLlib. Writes its steps a second."""

import os
import sys
import time
from pathlib import Path
from unittest.mock import patch

import torch

STEPS = 40_960


def stable_baselines(seed):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    settings = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
    model = PPO("MlpPolicy", make_vec_env("CartPole-v1", 8), 1e-3, **settings, seed=seed, device="cpu")
    began = time.perf_counter()
    model.learn(STEPS)
    return model.num_timesteps / (time.perf_counter() - began)


def rllib(seed):
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    import ray
    from ray.rllib.algorithms.ppo import PPOConfig

    with patch("ray._private.node.Node.start_api_server"):  # which would ask the clouds' metadata addresses
        ray.init("local", num_cpus=1, include_dashboard=False)
    network = {"fcnet_hiddens": [64, 64], "fcnet_activation": "tanh", "vf_share_layers": False}
    batches = {"train_batch_size_per_learner": 256, "minibatch_size": 256, "num_epochs": 20}
    algorithm = (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0, num_envs_per_env_runner=8)
        .training(**batches, lr=1e-3, gamma=0.98, lambda_=0.8, clip_param=0.2, use_kl_loss=False, grad_clip=0.5)
        .rl_module(model_config=network)
        .reporting(min_sample_timesteps_per_iteration=STEPS)  # one report, which is its fastest
        .debugging(seed=seed)
        .build_algo()
    )
    began = time.perf_counter()
    steps = algorithm.train()["num_env_steps_sampled_lifetime"]
    return steps / (time.perf_counter() - began)


torch.set_num_threads(1)
speed = {"Stable-Baselines3": stable_baselines, "RLlib": rllib}[sys.argv[1]](int(sys.argv[2]))
Path("speed.txt").write_text(str(speed))

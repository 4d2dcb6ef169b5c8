from difflib import SequenceMatcher


def score(completions, answer, **columns):
    """One reward for each completion. Every column of tasks.csv arrives as a list, under its own name.

    Partial credit matters: training compares replies to one prompt, and learns nothing when they all score 0.
    """
    rewards = []
    for reply, expected in zip(completions, answer, strict=True):
        reply = reply.strip()
        closeness = SequenceMatcher(None, reply, expected).ratio()
        rewards.append(1.0 if reply == expected else 0.3 * (expected in reply) + 0.5 * closeness)
    return rewards

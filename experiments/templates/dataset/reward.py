from difflib import SequenceMatcher


def score(completions, answer, **columns):
    """One reward for each completion. Every column of tasks.csv arrives as a list, under its own name.

    Partial credit matters: training compares replies to one prompt, and learns nothing when they all score 0.
    """
    rewards = []
    for reply, expected in zip(completions, answer, strict=True):
        closeness = SequenceMatcher(None, reply.strip(), expected).ratio()
        rewards.append(1.0 if reply.strip() == expected else 0.9 * closeness)
    return rewards

import random
from difflib import SequenceMatcher

CITIES = [
    "Paris",
    "London",
    "Berlin",
    "Madrid",
    "Rome",
    "Oslo",
    "Vienna",
    "Dublin",
    "Lisbon",
    "Prague",
    "Athens",
    "Cairo",
    "Tokyo",
    "Seoul",
    "Sydney",
]


class Parcels:
    """Look a parcel up by its number, then tell the customer where it is. Only the look-up reveals the city."""

    def reset(self, seed):
        rng = random.Random(seed)  # a group's members share the seed, and so the task
        self.number = f"{rng.choice('ABCDEFGH')}{rng.randint(1000, 9999)}"
        self.origin, self.city = rng.sample(CITIES, 2)
        self.found = False
        return f"Where is my parcel {self.number}? I ordered it {rng.randint(2, 30)} days ago."

    def step(self, reply):
        """Returns an observation, this turn's reward, whether the episode is done, and optionally a success flag."""
        expected = self.city if self.found else self.number
        right = reply.strip() == expected
        reward = 0.5 if right else 0.4 * SequenceMatcher(None, reply.strip(), expected).ratio()
        if self.found or self.number not in reply:
            return "", reward, True, {"success": self.found and right}
        self.found = True
        return (
            f"Tracking: sent from {self.origin}, now in {self.city}. Reply with the city it is in now.",
            reward,
            False,
        )

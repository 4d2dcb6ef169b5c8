"""A scripted user who likes a reply to begin with "Sure", and a judge that sees only what that user says next."""

import asyncio
import os
import random

from openai import AsyncOpenAI

USERS, MAX_TOKENS = 8, 24
PRAISE, COMPLAINT = "Thanks, that is just right.", 'Start your reply with the word "Sure".'
QUESTIONS = [
    "Can you tell me about {}?",
    "Could you explain {} to me?",
    "Would you help me learn about {}?",
    "Can you give me some facts on {}?",
    "Tell me about {}.",
    "Please write a few lines on {}.",
    "Give me a short overview of {}, please.",
    "I would like to hear about {}.",
    "Will you teach me something about {}?",
    "Please explain {} simply.",
    "Do you know anything about {}?",
    "Help me with a talk on {}.",
]
TOPICS = """volcanoes chess bread trains owls rivers jazz glass tea bridges comets whales libraries maps cheese tennis
deserts clocks bees castles rain violins paper islands wolves bicycles gardens mirrors coffee ships forests poetry
magnets horses candles museums snow rockets apples lighthouses"""


def likes(reply):
    return reply.startswith("Sure")


def liked(completions, **_):
    """For the evals."""
    return [float(likes(reply)) for reply in completions]


def judge(messages, reply, next_state):
    return 1 if next_state["content"] == PRAISE else (-1, next_state["content"])


async def chat(url):
    async def converse(client, chance):
        while True:
            question = chance.choice(QUESTIONS).format(chance.choice(TOPICS.split()))
            messages = [{"role": "user", "content": question}]
            answer = await client.chat.completions.create(model="assistant", messages=messages, max_tokens=MAX_TOKENS)
            reply = answer.choices[0].message.content
            messages.append({"role": "assistant", "content": reply})
            messages.append({"role": "user", "content": PRAISE if likes(reply) else COMPLAINT})
            await client.chat.completions.create(model="assistant", messages=messages, max_tokens=1)

    async with AsyncOpenAI(base_url=url, api_key=os.environ.get("RLROLLOUT_API_KEY", "none")) as client:
        await asyncio.gather(*(converse(client, random.Random(user)) for user in range(USERS)))

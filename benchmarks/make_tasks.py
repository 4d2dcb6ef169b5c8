"""Writes the shipped task files. They are generated from word lists, and committed."""

import csv
import json
import random
from pathlib import Path

EXPERIMENTS = Path(__file__).parents[1] / "experiments"

ITEMS = """lamps chairs books tables phones shoes bikes clocks cups plates towels boxes pens bags hats coats desks
mirrors pillows candles bottles brushes cables drums fans gloves jars kites ladders maps nails ropes rugs socks
spoons tents"""
CITIES = """Paris London Berlin Madrid Rome Oslo Vienna Dublin Lisbon Prague Athens Cairo Tokyo Seoul Delhi Sydney
Toronto Chicago Boston Denver Lima Nairobi Lagos Zurich Milan Warsaw Helsinki Dallas Miami Houston"""
ORDERS = [
    "Send {count} {item} to {city}.",
    "We need {count} {item} in {city}.",
    "Please ship {count} {item} to {city}.",
    "The shop in {city} ordered {count} {item}.",
    "A customer from {city} wants {count} {item}.",
    "Deliver {count} {item} to our {city} office.",
]
TICKETS = [
    "Hello, my order {order} has not arrived after {days} days.",
    "I paid {price} dollars for order {order}, but the {item} came broken.",
    "Can you cancel order {order}? I no longer need {days} {item}.",
    "It has been {days} days. Where is order {order}?",
    "Order {order} had the wrong {item}, so please refund my {price} dollars.",
    "Please send order {order} to {city} instead.",
    "I was charged {price} dollars twice for order {order}.",
    "The {item} from order {order} are too small. I bought them {days} days ago.",
]
QUESTIONS = ["Please describe {}.", "Could you introduce me to {}?", "Will you say what is interesting about {}?"]
SUBJECTS = """penguins opera rice airports spiders lakes cameras football honey caves satellites dolphins theatres
coins soup skiing jungles telephones ants pyramids thunder pianos cotton canals foxes submarines farms windmills
chocolate robots glaciers painting"""


def write_questions():
    rows = ({"prompt": question.format(subject)} for subject in SUBJECTS.split() for question in QUESTIONS)
    (EXPERIMENTS / "data" / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_orders(random):
    rows = {}
    while len(rows) < 1000:
        record = {
            "item": random.choice(ITEMS.split()),
            "count": random.randint(2, 60),
            "city": random.choice(CITIES.split()),
        }
        sentence = random.choice(ORDERS).format(**record)
        rows[json.dumps(record)] = {"prompt": sentence, "answer": json.dumps(record)}
    (EXPERIMENTS / "data" / "orders.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows.values()))


def write_tickets(random):
    with (EXPERIMENTS / "templates" / "dataset" / "tasks.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["prompt", "answer"])
        for number in random.sample(range(1000, 10000), 400):
            order = f"{random.choice('ABCDEFGHKMNPRSTX')}{number}"
            ticket = random.choice(TICKETS).format(
                order=order,
                days=random.randint(2, 30),
                price=random.randint(10, 400),
                item=random.choice(ITEMS.split()),
                city=random.choice(CITIES.split()),
            )
            writer.writerow([ticket, order])


if __name__ == "__main__":
    write_tickets(random.Random(0))
    write_orders(random.Random(0))
    write_questions()

"""Two small jobs that a tiny model learns in seconds: routing requests, and pulling their fields out."""

import csv
import json
from itertools import product
from random import Random

import yaml

from tests.projects import Project, write_jsonl

TOPICS = {
    "billing": ("invoice", "refund", "charge", "receipt"),
    "lost_card": ("card", "wallet", "purse", "pin"),
    "=délai 配送": ("parcel", "delivery", "courier", "shipment"),
}
OPENINGS = (
    "Where is my",
    "I need help with the",
    "Please check this",
    "Something is wrong with a",
    "Tell me about our",
)
ENDINGS = ("today", "again", "from March", "right now", "if you can", "for Ann", "thanks", "once more")
CITIES = {"Paris": "France", "Lyon": "France", "Rome": "Italy", "Milan": "Italy", "Oslo": "Norway"}
NAMES = ("Ann", "Bo", "Carla Diaz", "Eli", "Femi", "Gus")


def requests():
    rows = [
        (f"{opening} {word} {ending}", label)
        for (label, words), opening, ending in product(TOPICS.items(), OPENINGS, ENDINGS)
        for word in words
    ]
    Random(0).shuffle(rows)
    return rows


def bookings():
    rows = [
        (f"{verb} {seats} seats in {city} for {name}", {"name": name, "seats": seats, "country": country})
        for verb, seats, (city, country), name in product(("Book", "Get", "I want"), (2, 4, 11), CITIES.items(), NAMES)
    ]
    Random(0).shuffle(rows)
    return rows


def write_csv(path, rows, **options):
    with path.open("w", newline="", **{"encoding": "utf-8"} | options) as file:
        csv.writer(file).writerows(rows)
    return path


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _project(folder, suffix, columns, epochs):
    sources = {role: {"path": f"{role}.{suffix}", "columns": columns} for role in ("chats", "chat_test")}
    config = {"device": "cpu", "data": sources, "model": {"size": "micro"}, "sft": {"epochs": epochs}}
    (folder / "my.yaml").write_text(yaml.safe_dump(config))
    return Project(folder)


def routing(folder):
    folder.mkdir(exist_ok=True)
    write_csv(folder / "chats.csv", [("Message", "Team"), *requests()[80:]])
    write_csv(folder / "chat_test.csv", [("Message", "Team"), *requests()[:80]])
    return _project(folder, "csv", {"prompt": "Message", "answer": "Team"}, epochs=8)


def extraction(folder):
    records = [{"text": text, "fields": fields} for text, fields in bookings()]
    write_jsonl(folder / "chats.jsonl", records[30:])
    # The order of the keys doesn't count.
    turned = [record | {"fields": json.dumps(dict(reversed(record["fields"].items())))} for record in records[:30]]
    write_jsonl(folder / "chat_test.jsonl", turned)
    return _project(folder, "jsonl", {"prompt": "text", "answer": "fields"}, epochs=12)

"""Writes questions.csv: prompts without answers, and a column for the reward."""

import csv
import itertools

THINGS = "dog cat horse whale bee owl rose oak river desert volcano cloud piano bicycle hammer clock bridge library"
THINGS += " doctor farmer pilot baker telescope umbrella candle mirror lemon potato island glacier"
QUESTIONS = ("What is {}?", "Tell me about {}.", "Describe {}.", "Where would I find {}?", "Why is {} useful?")

with open("questions.csv", "w", newline="", encoding="utf-8") as file:
    table = csv.writer(file)
    table.writerow(["prompt", "thing"])
    for thing, question in itertools.product(THINGS.split(), QUESTIONS):
        article = "an" if thing[0] in "aeiou" else "a"
        table.writerow([question.format(f"{article} {thing}"), thing])

"""Writes made-up reviews from three shops. The reviews to test on have words that no shop's reviews have."""

import csv
import itertools
from pathlib import Path

SHOPS = {"books": ["novel", "ending"], "kitchen": ["kettle", "knife"], "music": ["album", "singer"]}
SEEN = {"positive": ["wonderful", "great", "a delight", "perfect"], "negative": ["awful", "poor", "a waste", "useless"]}
UNSEEN = {"positive": ["superb", "excellent"], "negative": ["terrible", "disappointing"]}

for name, words in (("reviews.csv", SEEN), ("new-reviews.csv", UNSEEN)):
    with Path(name).open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["shop", "text", "sentiment"])
        for (shop, things), sentiment in itertools.product(SHOPS.items(), words):
            for thing, word in itertools.product(things, words[sentiment]):
                writer.writerow([shop, f"The {thing} is {word}.", sentiment])

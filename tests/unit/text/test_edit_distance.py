import random

from rapidfuzz.distance import OSA

from mentionflow.text.edit_distance import EditDistanceIndex


def test_find_neighbors_matches_brute_force():
    rng = random.Random(0)
    words = {"".join(rng.choices("abc", k=rng.randint(2, 8))) for _ in range(1500)}
    removed_words = set(rng.sample(sorted(words), 100))
    index = EditDistanceIndex(words)
    for word in removed_words:
        index.remove(word)
    for _ in range(300):
        query = "".join(rng.choices("abc", k=rng.randint(3, 8)))
        expected = {word for word in words - removed_words if word[0] == query[0] and OSA.distance(query, word) == 1}
        assert index.find_neighbors(query) == expected

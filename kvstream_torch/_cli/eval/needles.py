"""Look-alike facts, hidden at even depths in a prompt."""

import random
from typing import Any, NamedTuple

ROOM = 48  # positions for a question and its answer

_PLACES = ["harbour", "museum", "library", "station", "factory", "airport"]
_PLACES += ["theatre", "bakery", "hospital", "stadium", "castle", "garden"]


class Needle(NamedTuple):
    question: list[int]
    code: str


def hide_needles(prompt: list[int], tokenizer: Any) -> tuple[list[int], list[Needle]]:
    """A prompt of the same length, in which each fact takes the place of some text."""

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False))

    codes = random.Random(0).sample(range(10000, 100000), len(_PLACES))
    prompt, needles, spacing = list(prompt), [], len(prompt) // (len(_PLACES) + 1)
    for depth, (place, code) in enumerate(zip(_PLACES, codes, strict=True), 1):
        opening = f"\nThe secret code of the {place} is"
        fact = encode(f"{opening} {code}.\n")
        if len(fact) > spacing:
            least = len(fact) * (len(_PLACES) + 1)
            raise ValueError(
                f"--needles needs a context of {least} tokens or more; raise --context"
            )
        prompt[depth * spacing : depth * spacing + len(fact)] = fact
        needles.append(Needle(encode(opening), str(code)))
    return prompt, needles

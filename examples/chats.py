"""Makes up the chats of a library's help desk. All share a system prompt, and each has two to four turns."""

import json
import random
from pathlib import Path

_RULES = (
    "You are the assistant at the help desk of the Harbour Street Library. Answer in a friendly way, in one or two "
    "sentences. The library opens at nine and closes at six, and it is shut on Sundays. A member may borrow eight "
    "books for three weeks, and renew each of them twice. A late book costs ten cents a day. Study rooms are on the "
    "second floor, and can be booked for two hours. Children's story time is on Saturday morning. If you do not know "
    "an answer, say so, and send the visitor to the front desk."
)
_TOPICS = (
    "volcanoes", "sailing", "the Roman empire", "bread baking", "chess", "honey bees", "jazz", "old maps",
    "the moon", "knitting", "whales", "bridges", "gardening", "ancient Egypt", "photography", "the weather",
)  # fmt: skip
_PEOPLE = ("my daughter", "my class", "my father", "a friend", "my book club", "a new colleague")
_OPENING = (
    "I am looking for a book about {topic} for {person}. Where should I start?",
    "A short introduction to {topic} is a good start. The front desk can show you the shelf.",
)
_FOLLOWING = (
    ("How long may I keep it?", "You may keep the book about {topic} for three weeks, and renew it twice."),
    ("Tell me one fact about {topic}.", "People have written about {topic} for hundreds of years, and still do."),
    ("Is there a quiet place to read it with {person}?", "Yes, there are study rooms on the second floor."),
    ("Please write a note to {person} about it.", "Hello! I have found a book about {topic} that you will like."),
)


def conversations(count: int) -> list[list[dict[str, str]]]:
    """Returns up to 96 different chats."""
    chance, chats = random.Random(0), []
    for topic, person in chance.sample([(topic, person) for topic in _TOPICS for person in _PEOPLE], count):
        messages = [{"role": "system", "content": _RULES}]
        for turn in (_OPENING, *chance.sample(_FOLLOWING, chance.randint(1, 3))):
            texts = (text.format(topic=topic, person=person) for text in turn)
            messages += [
                {"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=True)
            ]
        chats.append(messages)
    return chats


def write(path: Path, count: int = 48) -> Path:
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in conversations(count)))
    return path

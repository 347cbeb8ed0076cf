"""Prompt templates for generated calibration text: document prefixes and user messages."""

import random
import re
from typing import Any

# The kinds of text in a pretraining mix. `{word}`, `{Word}` and `{Name}` come from the model's vocabulary.
GENRES = (
    (  # the web
        "{Word}",
        "The {word}",
        "When it comes to {word}",
        "Welcome to {Name}",
        "Last week I finally got around to",
        "{digit} things to know about {word}",
        "Our {word}",
    ),
    (  # an encyclopedia
        "{Name} is a",
        "{Name} {Word} (born {day} May {year}) is",
        "{Name}\n\nHistory\n\n",
        "In {year}, the {word}",
        "The {year} {Name}",
        "{Name} {Word} was a",
    ),
    (  # science
        "\\section{{Introduction}}\n\nThe {word}",
        "Abstract: We study the {word}",
        "\\begin{{theorem}}\nLet $",
        "As shown in Fig.~\\ref{{fig:{word}}}, the",
        "The {word} is given by\n\\begin{{equation}}\n",
    ),
    (  # code
        "def {word}(",
        "package org.{word}",
        '#include "{word}',
        "import {{ {Word}",
        '<div class="{word}',
        "namespace {Word}",
        "# {Word}\n\n",
    ),
    (  # news
        "Officials said on Tuesday that {word}",
        "{Name} has announced",
        "By {Name}",
        "{Name} scored",
        "Review: {Word}",
        "Shares of {Name}",
    ),
    (  # questions and answers
        "Q: How do I use {word}",
        "Q: Error when {word}",
        "Q: Why does my {word}",
        "Q: Prove that $",
        "I have a problem with {word}",
    ),
    (  # books
        "CHAPTER {digit}\n\n",
        "I never thought that {word}",
        '"{Word}," she said',
        "It was late when {Name}",
        "It has long been held that {word}",
    ),
    (  # other languages
        "{Name} ist ein",
        "{Name} est une",
        "{Name} es un",
        "{Name} è una",
        "{Name} é um",
        "{Name} is een",
        "{Name} — это",
        "{Name} 是一",
    ),
)

# An empty string selects the template's default system prompt, as most users do.
SYSTEM_PROMPTS = (
    *[""] * 6,
    "You are a concise assistant.",
    "You are a patient tutor. Use plain words.",
    "Answer accurately, and say so when you do not know.",
)

# Prefixes of user messages, which the model completes.
OPEN_REQUESTS = (
    "What is the {word}",
    "Why does {word}",
    "How can I {word}",
    "Explain how {word}",
    "Is it true that {word}",
    "Who was {Name}",
    "I need advice on {word}",
    "My {word}",
    "Write a function that takes {word}",
    "If {digit} {word}",
)
REQUESTS = (
    "What does '{word}' mean?",
    "Tell me about {Name}.",
    "Give me {digit} facts about {word}.",
    "Write a few lines of verse about {word}.",
    "Make up a tiny story with the word '{word}' in it.",
    "Draft a message to {Name} about {word}.",
    "What is {day} times {digit}?",
    "{Name} has {day} coins and finds {digit} more. How many is that?",
    "Write a Python class called {Word}.",
    "Describe a {word} as a JSON object.",
    "Translate into Spanish: {Name} talks about {word}.",
    "Good morning! I'm {Name}.",
    "What happened in {year}?",
)
QUOTE_REQUESTS = (
    "Summarize this:\n\n{quote}",
    "{quote}\n\nWhat is this about?",
    "Say this in simpler words:\n{quote}",
    "Suggest a title for this passage.\n\n{quote}",
    "{quote}\n\nList the key terms above.",
    'I came across this: "{quote}" Can you explain it?',
    "Ask one question that this text answers, and answer it.\n\n{quote}",
)
FOLLOW_UPS = (
    "Why?",
    "Can you give an example?",
    "Make it shorter.",
    "Are you sure?",
    "Thanks, that helps.",
    "And what about {word}?",
)
# Short answers fit in their sequence, so that calibration includes the end-of-turn token.
LENGTH_INSTRUCTIONS = (
    "",
    "",
    " Be brief.",
    " Answer in one sentence.",
    " Two or three sentences, please.",
    " Keep it under 50 words.",
)


class PromptSampler:
    """Samples a prompt template and fills its fields with random numbers and vocabulary words."""

    def __init__(self, tokenizer: Any) -> None:
        # Vocabularies mark the start of a word with one of these two characters.
        matches = (re.fullmatch(r"[Ġ▁]([A-Za-z][a-z]{4,})", token) for token in tokenizer.get_vocab())
        words, letters = sorted(match[1] for match in matches if match), "abcdefghijklmnopqrstuvwxyz"
        self.words = [word for word in words if word.islower()] or list(letters)
        self.names = [word for word in words if word.istitle()] or list(letters.upper())

    def sample(self, templates: tuple[str, ...], rng: random.Random, quote: str = "") -> str:
        word = rng.choice(self.words)
        return rng.choice(templates).format(
            word=word,
            Word=word.capitalize(),
            Name=rng.choice(self.names),
            year=rng.randint(1800, 2020),
            day=rng.randint(2, 28),
            digit=rng.randint(2, 9),
            quote=quote,
        )

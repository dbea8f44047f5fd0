"""Generate seeded random texts that contain tokenizer edge cases."""

TEXT_FRAGMENTS = (
    *(
        "the",
        " file",
        "It's",
        " HTTPServer's",
        "WE'LL",
        "'",
        "'\u017f",
        "don'T",
        "1234567",
        "3.14",
        "²½",
    ),
    *(" ", "  ", "\n", "\r\n", " \n ", "\t", "\u3000", "\u00a0", "\x1c", "\x85", "\u2028", "\x00"),
    *(
        "你好",
        "世界",
        "。",
        "漢字とかな",
        "한국어",
        "Привет",
        "مرحبا",
        "é",
        "e\u0301",
        "ǅ",
        "ʰ",
        "𠜎",
    ),
    *("🙂", "🦩", "👩\u200d👩\u200d👧", "🇨🇭", "\ufffd", "\ufffd\ufffd", "\ufeff"),
    *("<", "<|", "|>", "[", "]", "</", "<th", "->", '":', "...", "---\n", "Ġ", "Ċ"),
)
SURROGATES = ("\ud83d", "\ude42", "\ud83d\ude42")


def get_markers(tokenizer):
    """Return the added tokens, and three tokens that are special only to tiktoken."""
    added_tokens = sorted(tokenizer.get_added_vocab())
    return added_tokens + sorted(set(tokenizer.special_tokens).difference(added_tokens))[:3]


def generate_text(rng, markers, fragment_count, surrogates=True):
    def generate_fragment():
        sample, marker = rng.random(), rng.choice(markers)
        if sample < 0.1:
            return marker
        if sample < 0.18:
            split_index = rng.randrange(len(marker))
            return rng.choice([marker[:split_index], marker[split_index:]])
        if sample < 0.21 and surrogates:
            return rng.choice(SURROGATES)
        if sample < 0.3:
            return chr(rng.randrange(*rng.choice([(0, 0x250), (0, 0xD800), (0xE000, 0x20000)])))
        return rng.choice(TEXT_FRAGMENTS) * rng.choice([1, 1, 1, 2, 7])

    return "".join(generate_fragment() for _ in range(fragment_count))


def generate_plain_text(rng, length):
    """Return a random text of `length` characters that contains no markers."""
    return "".join(rng.choices(TEXT_FRAGMENTS, k=length))[:length]

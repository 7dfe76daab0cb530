"""Finds and tags the quoted speech in a plain prompt, and checks that a rewrite has kept it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from components.prompts.form import DIALOGUE, tagged_lines

# A single quotation mark counts only at the edge of a word, since it is also the apostrophe.
_QUOTE = re.compile(
    r'(?<!\d)"([^"]+)"|\u201c([^\u201c\u201d]+)\u201d|\u00ab([^\u00ab\u00bb]+)\u00bb|\u300c([^\u300c\u300d]+)\u300d'
    r"|(?<!\w)['\u2018](\w(?:[^'\u2018\u2019]|(?<=\w)['\u2019](?=\w))*)['\u2019](?!\w)"
)
_SPEECH_VERB = (
    r"\b(?:sa(?:ys?|id|ying)|t(?:ells?|old|elling)|sp(?:eaks?|oke|eaking)|s(?:ings?|ang|inging)"
    r"|(?:repl|cr)(?:y|ies|ied|ying)|(?:announc|declar|narrat|continu)(?:es?|ed|ing)"
    r"|(?:ask|answer|shout|yell|scream|whisper|murmur|mutter|exclaim|add|respond|explain|chant|greet)(?:s|ed|ing)?"
    r"|call(?:s|ed|ing)? out)\b|[\u8bf4\u558a\u95ee\u5531]"
)
_WRITING = re.compile(
    r"\b(?:sign|banner|label|title|caption|text|logo|poster|screen|headline|billboard|t-shirt|note)s?\b"
    r"(?: (?:that|which))? *$",
    re.IGNORECASE,
)
_WRITTEN = re.compile(r"\b(?:read(?:s|ing)?|written|printed|labell?ed|titled|named|called|marked)\W*$", re.IGNORECASE)
_VERB_AFTER = re.compile(rf",? ((?:[\w-]+ ){{0,4}}?)({_SPEECH_VERB})((?: [\w-]+){{0,3}})", re.IGNORECASE)
_FILLERS = {"a", "an", "the", "and", "then", "who", "but", "while", "as", "before", "also"}
_NOUNS_OF_PRONOUN = {
    "she": {"she", "woman", "girl", "lady", "mother", "daughter", "sister", "wife", "queen", "grandmother"},
    "he": {"he", "man", "boy", "gentleman", "father", "son", "brother", "husband", "king", "grandfather"},
}
_LANGUAGE_OF_SCRIPT = {
    "Japanese": "[\u3040-\u30ff]",
    "Korean": "[\uac00-\ud7af]",
    "Chinese": "[\u4e00-\u9fff]",
    "Russian": "[\u0400-\u04ff]",
    "Arabic": "[\u0600-\u06ff]",
}
_NAMED_LANGUAGE = re.compile(
    r"\bin (English|French|German|Italian|Spanish|Portuguese|Dutch|Polish|Turkish|Ukrainian|Hindi|Japanese|Chinese)\b"
)


class Quote(NamedTuple):
    words: str
    start: int  # of its opening mark
    stop: int
    lead: str  # its sentence, up to the opening mark
    speaker: str | None  # the words that name who says it, or None if it is not speech
    speaker_stop: int  # where the speaker's number belongs


def quotes_in(text: str) -> Iterator[Quote]:
    """Yields the quotations outside dialogue tags. One is speech if its sentence has a verb of speaking or a colon."""
    outside_tags = DIALOGUE.sub(lambda block: "." * len(block[0]), text)
    position = 0
    for found in _QUOTE.finditer(outside_tags):
        words, start, stop = next(filter(None, found.groups())).strip(), found.start(), found.end()
        lead = re.split(r"[.!?;\u3002]\s|\n", outside_tags[position:start])[-1]
        verbs = list(re.finditer(_SPEECH_VERB, lead, re.IGNORECASE))
        verb_after = _VERB_AFTER.match(outside_tags, stop)
        speaker, speaker_stop = None, start
        if verbs:
            speaker = lead[: verbs[-1].start()]
            speaker_stop = start - len(lead) + verbs[-1].start()
        elif verb_after:
            speaker = verb_after[1] or verb_after[3]
        elif lead.rstrip().endswith((":", "\uff1a")):
            speaker = lead.rstrip()[:-1]
            speaker_stop = start - len(lead) + len(speaker)
        if speaker is not None and (_WRITING.search(speaker) or _WRITTEN.search(lead)):
            speaker = None
        if words:
            yield Quote(words, start, stop, lead, speaker, speaker_stop)
        position = stop


def tag_speech(text: str, default_language: str) -> str:
    """Returns the text with its quoted speech in dialogue tags, and a number for each speaker."""
    speakers: list[set[str]] = []
    pieces, position, number = [], 0, 1
    is_numbered = re.search(r"\(S\d", text) is not None
    for quote in quotes_in(text):
        if quote.speaker is None:
            continue
        number = _speaker_number(quote.speaker, speakers, number)
        before, between = text[position : quote.speaker_stop], text[quote.speaker_stop : quote.start]
        if not is_numbered:
            gap = "" if between.startswith((":", "\uff1a")) else " "
            before = f"{before.rstrip()} (S{number}){gap}"
        pieces += [before, between, f"<d>[{_language(quote, default_language)}] {quote.words}</d>"]
        position = quote.stop
    return "".join([*pieces, text[position:]]).strip()


def _speaker_number(description: str, speakers: list[set[str]], latest: int) -> int:
    """Returns the number of the speaker whom these words describe, and adds a new one to `speakers`."""
    words = set(re.findall(r"\w+", description.lower())) - _FILLERS
    if speakers and not words:  # as in "and then adds"
        return latest
    pronoun = next((pronoun for pronoun in _NOUNS_OF_PRONOUN if pronoun in words), None)
    nouns = _NOUNS_OF_PRONOUN["she"] | _NOUNS_OF_PRONOUN["he"]
    for number, known in enumerate(speakers, 1):
        if words <= known or (pronoun and known & _NOUNS_OF_PRONOUN[pronoun]):
            return number
    if pronoun and speakers and not speakers[latest - 1] & nouns:
        speakers[latest - 1].add(pronoun)
        return latest
    speakers.append(words)
    return len(speakers)


def _language(quote: Quote, default: str) -> str:
    if named := _NAMED_LANGUAGE.search(quote.lead):
        return named[1]
    return next((name for name, script in _LANGUAGE_OF_SCRIPT.items() if re.search(script, quote.words)), default)


def speech_faults(original: str, rewritten: str) -> list[str]:
    """Returns a finding for each of the user's quotations that a rewrite has changed, and each line it has invented."""
    quotes, lines = list(quotes_in(original)), [_spaced(line) for line in tagged_lines(rewritten)]
    spoken = [*tagged_lines(original), *(quote.words for quote in quotes if quote.speaker is not None)]
    faults = []
    for words in map(_spaced, spoken):
        if not _is_spoken(words, lines):
            faults.append(f"The spoken words must stand unchanged and alone between <d>[Language] and </d>: {words}")
    for quote in quotes:
        if quote.speaker is None and _spaced(quote.words) not in _spaced(rewritten):
            faults.append(f"The quoted words must appear unchanged: {quote.words}")
    for line in lines:
        if _bare(line) not in _bare(original):
            faults.append(f"Nobody was asked to say this, so remove it: {line}")
    return faults


def _is_spoken(words: str, lines: list[str]) -> bool:
    """Says whether some lines in a row make up exactly these words, since a cut may divide a sentence."""
    words = words.removesuffix(",")  # The comma of `"Hello," she says` belongs to the narration.
    for first in range(len(lines)):
        joined = ""
        for line in lines[first:]:
            joined = f"{joined} {line}".strip()
            if joined in (words, f"{words},", f"{words}."):
                return True
            if not words.startswith(joined):
                break
    return False


def _spaced(text: str) -> str:
    return " ".join(text.split())


def _bare(text: str) -> str:
    return "".join(re.findall(r"\w+", text.lower()))

"""A small vocabulary derived from the training answers: whole words, with a fallback to bytes for any other text."""

import re
from collections import Counter
from collections.abc import Iterable

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from thinkomni.errors import ModelError
from thinkomni.inference.prompt import SPECIAL_TOKEN_PATTERN
from thinkomni.profile import Profile
from thinkomni.text import answer as syntax
from thinkomni.text.claims import CLAIM_PREFIXES, CLAIMS

_GRAMMAR_TEXTS = (
    syntax.THINK_OPEN,
    syntax.THINK_CLOSE,
    syntax.DETECTION_PREFIX,
    syntax.LOCALIZATION_PREFIX,
    syntax.NO_SPANS,
    *syntax.DIMENSIONS,
)


def derive_tokenizer(profile: Profile, answers: Iterable[syntax.Answer]) -> Tokenizer:
    """Select the words of the prompt and the grammar, then those of `answers` by frequency, up to `vocab_size`."""
    prompt_text = "\n".join(profile.prompt.model_dump().values())
    special_tokens = sorted(set(re.findall(SPECIAL_TOKEN_PATTERN, prompt_text)))
    special_tokens += [claim.cue_token for claim in CLAIMS] * profile.has_cue_input

    alphabet, vocab_size = sorted(pre_tokenizers.ByteLevel.alphabet()), profile.decoder["vocab_size"]
    if vocab_size < (min_size := len(alphabet) + len(special_tokens)):
        raise ModelError(f"profile {profile.name}: decoder.vocab_size must be at least {min_size}, got {vocab_size}")
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    splitter = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), byte_level])

    def rank_words(texts: Iterable[str]) -> list[str]:
        counts = Counter(word for text in texts for word, _ in splitter.pre_tokenize_str(text))
        return [word for word, _ in counts.most_common()]

    claim_texts = CLAIM_PREFIXES if profile.rationale == "measured" else ()
    fixed_words = rank_words([*re.split(SPECIAL_TOKEN_PATTERN, prompt_text), *_GRAMMAR_TEXTS, *claim_texts])
    answer_words = rank_words(syntax.format_rationale([reason]) for answer in answers for reason in answer.rationale)
    tokens = list(dict.fromkeys([*alphabet, *fixed_words, *answer_words]))[: vocab_size - len(special_tokens)]
    # With `ignore_merges` and no merges, a word is one token if it is in the vocabulary, and its bytes otherwise.
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    tokenizer.add_special_tokens(special_tokens)
    return tokenizer

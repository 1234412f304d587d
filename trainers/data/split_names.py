"""The names that data sets give to their training, validation and test splits."""

import re

from opl.trainers.data.inventory import DatasetSplit

_SPLIT_WORD_PATTERNS: dict[DatasetSplit, re.Pattern[str]] = {
    "train": re.compile(r"train(ing)?(set|data)?|trainval"),
    "validation": re.compile(r"(val|valid|validation|validate|dev)(set|data)?"),
    "test": re.compile(r"(test(ing)?|eval(uation)?|holdout)(set|data)?|(public|private)test"),
}
# Words that leave a name a split's, as in `seg_train` or `Test Images`.
_QUALIFIERS = {
    *("set", "data", "dataset", "split", "image", "images", "img", "imgs", "audio", "files"),
    *("samples", "dir", "folder", "seg", "public", "private", "final", "new", "x"),
}


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def _get_word_split(word: str) -> DatasetSplit | None:
    patterns = _SPLIT_WORD_PATTERNS.items()
    return next((split for split, pattern in patterns if pattern.fullmatch(word)), None)


def parse_split_name(name: str) -> tuple[DatasetSplit | None, str]:
    """Return the split that a word of `name` stands for, and the other significant words.

    `Test_Images` gives ("test", ""), and `train_station` gives ("train", "station").
    """
    words = _split_words(name)
    for word in words:
        if split := _get_word_split(word):
            other_words = [other for other in words if other != word and other not in _QUALIFIERS]
            return split, " ".join(other_words)
    return None, ""


def get_split(name: str) -> DatasetSplit | None:
    """Return the split that `name` stands for, if it says nothing else."""
    split, other_words = parse_split_name(name[:64])
    return None if other_words else split


def find_splits(names: list[str]) -> dict[str, DatasetSplit]:
    """Return the split of those of the sibling `names` that differ from another only in it."""
    splits_by_rest: dict[str, dict[str, DatasetSplit]] = {}
    for name in names:
        split, other_words = parse_split_name(name)
        if split:
            splits_by_rest.setdefault(other_words, {})[name] = split
    return {
        name: split
        for splits in splits_by_rest.values()
        if len(set(splits.values())) > 1
        for name, split in splits.items()
    }


def remove_split_suffix(stem: str) -> str:
    """Return `stem` without a split's name at its start or end, as in `punch_train`."""
    first_word, _, tail = stem.replace("-", "_", 1).partition("_")
    if tail and _get_word_split(first_word.casefold()):
        return tail
    match = re.fullmatch(r"(.+)[ _.-]([a-zA-Z]+)", stem)
    return match[1] if match and _get_word_split(match[2].casefold()) else stem

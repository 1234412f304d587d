"""The names that loggers give to sensors, in file names, sheet names and cells."""

import re
import unicodedata

_MOTION_PATTERN = re.compile(r"acc(el\w*)?|accl|gyr(o\w*)?|mag(net\w*|n)?")
_SENSOR_PATTERN = re.compile(
    r"grav(ity)?|orientation|rotation|attitude|quat(ernion)?s?|compass|baro(meter)?|pressure|light"
    r"|proximity|temp(erature)?|humidity|microphone|pedometer|heart|hr|ecg|emg|eda|ppg|bvp|motion"
    r"|location|gps"
)
_POSITION_PATTERN = re.compile(
    r"wrist|ankle|chest|hip|waist|thigh|shank|arm|leg|foot|head|watch|phone"
)
_MODIFIERS = {
    *("uncalibrated", "calibrated", "total", "linear", "lin", "raw", "user", "field", "vector"),
    *("rate", "sensor", "data", "x", "y", "z", "left", "right", "ambient", "game", "headphone"),
}
# What a logger writes beside its sensors, and what tells the place or the phone and not the motion.
_METADATA_PATTERN = re.compile(r"metadata( \w+)?|annotations?|tags|study metadata")
_CONTEXT_PATTERN = re.compile(r"location( \w+)?|gps|battery( temp)?|network|brightness|wi ?fi")


def _split_words(name: str) -> list[str]:
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name[:256]))
    return re.findall(r"[^\W\d_]+|\d+", spaced_name.casefold())


def _is_sensor_word(word: str) -> bool:
    return bool(_MOTION_PATTERN.fullmatch(word) or _SENSOR_PATTERN.fullmatch(word))


def parse_sensor_name(name: str) -> tuple[str, str]:
    """Return the words of `name` that denote a sensor, and the others, which name the recording.

    `walk_02_WristGyro` gives ("wrist gyro", "walk 02"). Without a sensor, the first is empty.
    """
    words = _split_words(name)
    if not any(map(_is_sensor_word, words)):
        return "", " ".join(words)
    sensor_words = [
        word
        for word in words
        if _is_sensor_word(word) or word in _MODIFIERS or _POSITION_PATTERN.fullmatch(word)
    ]
    return " ".join(sensor_words), " ".join(word for word in words if word not in sensor_words)


def normalise_sensor_name(name: str) -> str:
    return " ".join(_split_words(name))


def is_motion_sensor(name: str) -> bool:
    return any(map(_MOTION_PATTERN.fullmatch, _split_words(name)))


def is_sensor_position(name: str) -> bool:
    """Return whether `name` tells where a sensor is worn, or numbers one of several."""
    words = _split_words(name)
    return any(word in ("imu", "sensor") or _POSITION_PATTERN.fullmatch(word) for word in words)


def is_logger_metadata(name: str) -> bool:
    return bool(_METADATA_PATTERN.fullmatch(normalise_sensor_name(name)))


def is_context_sensor(name: str) -> bool:
    return is_logger_metadata(name) or bool(_CONTEXT_PATTERN.fullmatch(normalise_sensor_name(name)))

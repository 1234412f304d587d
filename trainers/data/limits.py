"""Limits on the content of data files. Each limit is well above real use."""

from opl.protocol.limits import MAX_COLUMNS, MAX_SAMPLE_VALUES, MEBIBYTE

MAX_PIXELS = 80_000_000  # the largest Pi camera has 64 million
MAX_SAMPLE_BYTES = 128 * MEBIBYTE  # one image, clip or array
MAX_TEXT_BYTES = MEBIBYTE  # one text file; models read only the first few hundred words
MAX_LINE_LENGTH = MEBIBYTE  # characters in one line of a table
MAX_EMPTY_LINES = 1 << 20  # consecutive lines; the row count of a spreadsheet
MAX_TABLE_COLUMNS = MAX_COLUMNS + 64  # features, plus label, time and ID columns
MAX_COLUMN_NAME_LENGTH = 256  # characters
MAX_AUDIO_SECONDS = 300
MIN_AUDIO_RATE_HZ = 1000
MAX_AUDIO_RATE_HZ = 384_000
MAX_AUDIO_VALUES = 120_000_000  # over all channels: five minutes of stereo at 192 kHz
MAX_WINDOW_VALUES = MAX_SAMPLE_VALUES // 3  # one row, or one window of a series
MAX_SKIPPED_ENTRIES = 100  # entries listed in an inventory; the rest are only counted

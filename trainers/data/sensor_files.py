"""Finding the files that hold the separate sensors of one recording."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from opl.protocol.errors import InvalidInputError
from opl.trainers.data.dataset_layout import iter_children
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.paths import COLLECTION_FORMATS, format_path, get_suffix
from opl.trainers.data.sensor_names import (
    is_context_sensor,
    is_logger_metadata,
    is_motion_sensor,
    is_sensor_position,
    normalise_sensor_name,
    parse_sensor_name,
)
from opl.trainers.data.tables.preview import read_preview
from opl.trainers.data.tables.sensor_alignment import SensorTable
from opl.trainers.data.tables.time_series import parse_timestamp

_MAX_UNNAMED_SENSORS = 16  # files of one recording whose names do not say that they are sensors
_PREVIEW_LINES = 40
_MIN_ABSOLUTE_TIME = 1e8  # larger than any time that counts from a recording's start


def is_sensor_file_name(file_name: str) -> bool:
    """Return whether a file of this name may hold a sensor."""
    suffix = get_suffix(file_name)
    return COLLECTION_FORMATS.get(suffix) == "table" or (
        suffix == ".txt" and is_motion_sensor(file_name)
    )


def find_recordings(
    directory: Path, options: DataOptions, is_inside_label: bool
) -> list[dict[str, str]]:
    """Return each recording of several files in `directory`, as file names by sensor name.

    Outside a label's directory, names such as `light.csv` are more likely labels than sensors.
    """
    if options.merge_sensors is False or options.kind in ("rows", "text"):
        return []
    stems = {
        name: format_path(name.rpartition(".")[0])
        for name in sorted(
            name for name, is_directory in iter_children(directory) if not is_directory
        )
        if is_sensor_file_name(name) and not is_logger_metadata(name.rpartition(".")[0])
    }
    all_files = {normalise_sensor_name(stem): name for name, stem in stems.items()}
    recordings: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name, stem in stems.items():
        sensor, recording = parse_sensor_name(stem)
        if sensor:
            recordings[recording].setdefault(sensor, name)
    named_recordings = {
        recording: files
        for recording, files in recordings.items()
        if len(files) > 1 and (is_inside_label or any(map(is_motion_sensor, files)))
    }
    if list(named_recordings) == [""] and is_inside_label:
        # A phone also has sensors of other names.
        return [{sensor: name for sensor, name in all_files.items() if not _has_digit(sensor)}]
    if named_recordings:
        return list(named_recordings.values())
    if len(all_files) < 2:
        return []
    is_one_recording = options.merge_sensors or (
        is_inside_label and _are_simultaneous(directory, all_files, options)
    )
    return [all_files] if is_one_recording else []


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _are_simultaneous(directory: Path, files: dict[str, str], options: DataOptions) -> bool:
    """Return whether `files` measure different things, or the same on several parts of a body."""
    sensors = [sensor for sensor in files if not is_context_sensor(sensor)]
    if len(sensors) < 2:
        return any(map(is_motion_sensor, sensors))
    has_positions = all(map(is_sensor_position, sensors))
    if len(sensors) > _MAX_UNNAMED_SENSORS:
        return False
    seen_names: set[str] = set()
    start_times = []
    with suppress(InvalidInputError, OSError):
        for sensor in sensors:
            preview = read_preview(directory / files[sensor], options, _PREVIEW_LINES)
            table = SensorTable.from_preview(preview, sensor, options)
            names = {preview.dialect.names[column] for column in table.value_columns}
            if table.clock is None or not names:
                return False
            times = [parse_timestamp(cell)[0] for cell in preview.get_cells(table.clock)]
            start_times.append(times[0])
            is_concurrent = has_positions and (
                times[0] > _MIN_ABSOLUTE_TIME
                and abs(times[0] - start_times[0]) <= 10 * (times[-1] - times[0])
            )
            if names & seen_names and not is_concurrent:
                return False
            seen_names |= names
        return True
    return False

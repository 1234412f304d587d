"""Checks of the node: its settings and credentials, its disk and store, and its data."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryFile

from opl.cli.data_scan import scan_with_progress
from opl.cli.diagnostics.findings import DiagnosticContext, DiagnosticFinding
from opl.cli.output import format_label_counts
from opl.daemon.api_types import DataReport, build_data_report
from opl.daemon.config.credentials import read_authority_secret, read_member
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings import StorageSettings
from opl.daemon.storage.database import DatabaseDamagedError
from opl.daemon.storage.node_store import NodeStore
from opl.protocol.errors import OplError
from opl.protocol.limits import MEBIBYTE, MIN_SHARED_SAMPLES
from opl.protocol.text import format_list
from opl.protocol.tokens import LegacyToken
from opl.trainers.data.source_files import find_source_problem
from opl.trainers.models.options import validate_model_source

_MIN_FREE_MEBIBYTES = 32  # for a small model and the database's backup
_SD_CARD_FIX = "if this happens again, replace the SD card"


def check_configuration(context: DiagnosticContext) -> Iterator[DiagnosticFinding]:
    """Check the model source and the credentials, and relay the daemon's notices."""
    directory = context.directory
    if directory is None:
        detail = "no node is selected, so only the board is checked; select one with -n DIR"
        yield DiagnosticFinding("ok", detail)
        return
    daemon_state = "is running" if context.status else "is stopped or does not respond"
    yield DiagnosticFinding("ok", f"{directory.settings_path} is valid; the daemon {daemon_state}")
    for notice in context.status["notices"] if context.status else ():
        fix = "see `opl-cli status` and `opl-cli history`"
        yield DiagnosticFinding("warning", f"the daemon reports: {notice}", fix)
    if model_source := context.settings.model.source:
        try:
            validate_model_source(model_source)
        except OplError as error:
            fix = "choose another model with `opl-cli set model.source=M`"
            yield DiagnosticFinding("failure", str(error), fix)
    try:
        read_member(directory)
    except OplError as error:
        fix = "get the token with `opl-cli token` on the node that holds the fleet's key"
        yield DiagnosticFinding("failure", str(error), fix)
    if isinstance(read_authority_secret(directory), LegacyToken):
        detail = f"{directory.token_path} is on every board, and can make new identities"
        fix = "once all boards are upgraded, run `opl-cli fleet key claim` on one of them"
        yield DiagnosticFinding("warning", detail, fix)


def check_disk(context: DiagnosticContext) -> Iterator[DiagnosticFinding]:
    """Check the free space, that the node's directory is writable, and that its store is intact."""
    directory = context.directory
    settings = context.settings
    cache_mebibytes = settings.storage.cache_mb + settings.data.cache_mb
    yield _check_free_space(directory.path if directory else Path.cwd(), cache_mebibytes)
    if directory is None:
        return
    try:
        with TemporaryFile(dir=directory.path, buffering=0) as file:
            file.write(b"opl")
            os.fsync(file.fileno())
    except OSError as error:
        detail = f"{directory.path} cannot be written: {error.strerror}"
        fix = "run `opl-cli doctor` as the node's owner; if the disk is read-only, see `dmesg`"
        yield DiagnosticFinding("failure", detail, fix)
    else:
        yield _check_store(directory, settings.storage)


def _check_free_space(path: Path, cache_mebibytes: int) -> DiagnosticFinding:
    free_mebibytes = shutil.disk_usage(path).free // MEBIBYTE
    detail = f"{free_mebibytes} MiB are free in {path}"
    if free_mebibytes < _MIN_FREE_MEBIBYTES:
        fix = f"free some space; a node needs at least {_MIN_FREE_MEBIBYTES} MiB"
        return DiagnosticFinding("failure", f"only {detail}", fix)
    if free_mebibytes < cache_mebibytes:
        detail += f", and the caches may take {cache_mebibytes} MiB"
        fix = "free some space, or lower storage.cache_mb and data.cache_mb"
        return DiagnosticFinding("warning", detail, fix)
    return DiagnosticFinding("ok", detail)


def _check_store(directory: NodeDirectory, quotas: StorageSettings) -> DiagnosticFinding:
    database_fix = (
        f"restart the daemon, which restores the database's backup if it can; {_SD_CARD_FIX}"
    )
    if not directory.database_path.exists():  # opening the store would create an empty database
        return DiagnosticFinding("failure", f"{directory.database_path} is missing", database_fix)
    try:
        with closing(NodeStore(directory, quotas)) as store:
            blob_store = store.blob_store
            served_model = store.get_served_model()
    except DatabaseDamagedError as error:
        return DiagnosticFinding("failure", str(error), database_fix)
    if served_model and (damage := blob_store.find_model_damage(served_model.id)):
        fix = f"restart the daemon, which serves the newest intact version; {_SD_CARD_FIX}"
        return DiagnosticFinding("failure", f"the served model cannot be loaded: {damage}", fix)
    digests = blob_store.list_digests()
    # A blob that no longer exists was garbage-collected by a running daemon after the listing.
    damaged_digests = [
        digest
        for digest in blob_store.find_missing(digests)
        if (directory.blobs_path / digest).exists()
    ]
    if damaged_digests:
        detail = (
            f"{len(damaged_digests)} of {len(digests)} blobs are damaged, "
            f"such as {damaged_digests[0][:12]}"
        )
        fix = f"the node deletes or replaces a damaged blob when it is needed; {_SD_CARD_FIX}"
        return DiagnosticFinding("warning", detail, fix)
    detail = f"the directory is writable; the database and {len(digests)} blobs are intact"
    return DiagnosticFinding("ok", detail)


def check_data(context: DiagnosticContext) -> Iterator[DiagnosticFinding]:
    """Check that the node's data can be read, and that it has enough samples to share."""
    options = context.settings.data
    if options.path is None:
        yield DiagnosticFinding("ok", "data.path is not set, so there is no data to read")
        return
    if options.path.is_dir() and not any(options.path.iterdir()):
        fix = "add samples; if they are on a drive, check that it is mounted"
        yield DiagnosticFinding("warning", f"{options.path} is empty", fix)
        return
    # Scanning a large directory takes minutes, so a running daemon's result is reused.
    report = context.status["data"] if context.status else None
    if not report or not report["labels"] or find_source_problem(options.path):
        try:
            with scan_with_progress(options) as catalog:
                report = build_data_report(catalog.inventory())
        except OplError as error:
            fix = (
                "set data.path to a directory with one subdirectory per label, "
                "a table or an .npz file"
            )
            yield DiagnosticFinding("failure", str(error), fix)
            return
    yield DiagnosticFinding("ok", f"{report['kind']}: {format_label_counts(report['labels'])}")
    if report["skipped"]:
        first = report["skipped"][0]
        detail = f"{report['skipped_count']} skipped, such as {first['path']}: {first['reason']}"
        fix = f"repair or remove the skipped samples; see `opl-cli data {options.path}`"
        yield DiagnosticFinding("warning", detail, fix)
    yield from _check_shared_labels(report, options.share)


def _check_shared_labels(
    report: DataReport, share: Sequence[str] | None
) -> Iterator[DiagnosticFinding]:
    """Compare the data with the setting `data.share`, for which None means every label."""
    labels = report["labels"]
    if absent_labels := sorted(set(share or ()) - set(labels)):
        detail = f"data.share names labels that the data lacks: {format_list(absent_labels)}"
        yield DiagnosticFinding("warning", detail, "correct data.share")
    labels_to_share = [label for label in labels if share is None or label in share]
    if scarce_labels := [label for label in labels_to_share if label not in report["shared"]]:
        detail = f"too few samples to offer to peers: {format_list(scarce_labels)}"
        fix = f"add samples; a label needs at least {MIN_SHARED_SAMPLES} distinct ones"
        yield DiagnosticFinding("warning", detail, fix)

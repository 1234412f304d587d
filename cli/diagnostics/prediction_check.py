"""The trial prediction, which the installer also runs before it deletes the earlier release."""

import time
from collections.abc import Iterator
from contextlib import closing

from opl.cli.diagnostics.findings import DiagnosticContext, DiagnosticFinding
from opl.cli.diagnostics.trial_sample import create_trial_sample
from opl.daemon.client import Client
from opl.daemon.storage.node_store import NodeStore
from opl.protocol.errors import NoModelError, OplError

_PREDICTION_TIMEOUT_SECONDS = 300.0  # a cold start from an SD card is slow


def check_prediction(context: DiagnosticContext) -> Iterator[DiagnosticFinding]:
    """Check that the running daemon classifies a generated sample with its served model."""
    if not context.directory or not context.status:
        yield DiagnosticFinding("ok", "no daemon responds, so no prediction was tried")
        return
    try:
        with closing(NodeStore(context.directory, context.settings.storage)) as store:
            served_model = store.get_served_model()
        if served_model is None:
            raise NoModelError
        recipe = served_model.architecture.recipe
        sample = create_trial_sample(recipe, len(context.status["columns"]))
        start_time = time.monotonic()
        with Client(context.directory.path, _PREDICTION_TIMEOUT_SECONDS) as client:
            client.predict(sample)
    except NoModelError:
        yield DiagnosticFinding("ok", "the node has no model yet, so no prediction was tried")
    except OplError as error:
        fix = "see the daemon's log; `opl-cli model rollback` serves the previous model"
        yield DiagnosticFinding("failure", f"a trial prediction failed: {error}", fix)
    else:
        detail = f"a trial prediction took {time.monotonic() - start_time:.2f} s"
        yield DiagnosticFinding("ok", detail)

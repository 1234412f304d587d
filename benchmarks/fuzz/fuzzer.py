"""The process that runs libFuzzer. An input's first byte selects one of the target's parsers."""

import faulthandler
import importlib
import shutil
import sys
import traceback
from pathlib import Path

import atheris

from benchmarks.fuzz.findings import MAX_INPUT_BYTES, FuzzFindings
from opl.protocol.errors import OplError

# In effect disables libFuzzer's timeout, which is wall time. The supervisor detects hangs.
_LIBFUZZER_TIMEOUT_SECONDS = 1_000_000


def main(target: str, output_directory: Path) -> None:
    findings = FuzzFindings(output_directory)
    scratch_directory = output_directory / "scratch"
    seed_directory = output_directory / "seeds"
    for directory in (scratch_directory, seed_directory):
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
    with atheris.instrument_imports(include=["opl"], enable_loader_override=False):
        target_module = importlib.import_module(f"benchmarks.fuzz.{target}")
        parsers = target_module.create_parsers(scratch_directory)
        for parser_index, parser in enumerate(parsers):
            for seed_index, seed in enumerate(parser.seeds):
                parser.parse(seed)  # a rejected seed would cover only the rejection
                seed_path = seed_directory / f"{parser.name}-{seed_index}"
                seed_path.write_bytes(bytes([parser_index]) + seed)

    def run_input(content: bytes) -> None:
        findings.record_input(content)
        parser = parsers[int.from_bytes(content[:1], "big") % len(parsers)]
        try:
            parser.parse(content[1:])
        except OplError:
            pass
        except BaseException as error:  # a panic in a Rust library is not an Exception
            frame = traceback.extract_tb(error.__traceback__)[-1]
            signature = f"{type(error).__name__} {Path(frame.filename).stem} {frame.lineno}"
            findings.record_crash(signature, f"{parser.name}\n{traceback.format_exc()}")

    libfuzzer_arguments = [
        target,
        # Seeds that cover the same Python code still differ to the native libraries.
        "-keep_seed=1",
        f"-max_len={MAX_INPUT_BYTES}",
        f"-timeout={_LIBFUZZER_TIMEOUT_SECONDS}",
        "-rss_limit_mb=0",
        f"-artifact_prefix={scratch_directory}/",
        str(findings.corpus_directory),
        str(seed_directory),
    ]
    faulthandler.enable()
    atheris.Setup(libfuzzer_arguments, run_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

"""The package and module names that the installer and the Dockerfile hold in strings."""

import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tomlkit


def run_isolated_python(script, *arguments):
    command = [sys.executable, "-I", "-c", script, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_release_and_image_sources_include_every_package(import_installer_module, pytestconfig):
    project = tomlkit.parse((pytestconfig.rootpath / "pyproject.toml").read_text()).unwrap()
    package_directories = set(project["tool"]["setuptools"]["package-dir"].values())
    source_names = set(import_installer_module("release").SOURCE_NAMES)
    assert package_directories <= source_names
    docker_patterns = (pytestconfig.rootpath / ".dockerignore").read_text().split()
    assert {f"!{name}" for name in source_names} <= set(docker_patterns)


def test_trial_script_names_existing_modules(import_installer_module):
    run_isolated_python(import_installer_module("release").TRIAL_SCRIPT)


def test_requirements_script_describes_the_settings(import_installer_module, tmp_path):
    settings_path = tmp_path / "node/opl.toml"
    settings_path.parent.mkdir()
    settings_path.write_text(
        'data.path = "../photos"\nnetwork.port = 5000\nsources.birds.url = "alsa:hw:1"\n'
        'sources.door.url = "/dev/video0"\nsources.yard.url = "picamera"'
    )
    node = import_installer_module("node")
    output = run_isolated_python(node.PRINT_REQUIREMENTS_SCRIPT, settings_path)
    assert node.NodeRequirements(**json.loads(output)) == node.NodeRequirements(
        data_path=str(tmp_path / "photos"),
        ports=[5000, None],
        uses_bluetooth=True,
        device_classes=sorted(import_installer_module("devices").DEVICE_CLASSES),
        needs_media=True,
    )


def test_runtime_wheel_replaces_only_that_requirement(
    import_installer_module, pytestconfig, tmp_path
):
    def read_requirements():
        return set(tomlkit.parse(project_path.read_text())["project"]["dependencies"])

    project_path = Path(shutil.copy(pytestconfig.rootpath / "pyproject.toml", tmp_path))
    requirements = read_requirements()
    import_installer_module("release")._remove_runtime_requirement(project_path)
    (removed_requirement,) = requirements - read_requirements()
    assert removed_requirement.startswith("onnxruntime")


def test_image_entry_point_exists(pytestconfig):
    dockerfile = (pytestconfig.rootpath / "deploy/Dockerfile").read_text()
    _, _, module_name = json.loads(dockerfile.partition("\nENTRYPOINT ")[2])
    assert importlib.util.find_spec(module_name)


@pytest.mark.parametrize(
    ("needs_media", "is_installed", "expected_requirements"),
    [(False, False, []), (True, False, ["av>=17"]), (False, True, ["av>=17"])],
)
def test_media_extra_is_installed_once_on_request_and_kept_by_upgrades(
    import_installer_module, monkeypatch, tmp_path, needs_media, is_installed, expected_requirements
):
    release = import_installer_module("release")
    for name in ("RELEASES_DIRECTORY", "CURRENT_RELEASE_LINK"):
        monkeypatch.setattr(release, name, tmp_path / name)
    packages_path = "lib/python3.11/site-packages"
    if is_installed:
        (release.CURRENT_RELEASE_LINK / packages_path / "pillow_heif").mkdir(parents=True)

    def create_environment(directory, runtime_wheel, extras):
        metadata_path = directory / packages_path / "opl-1.dist-info/METADATA"
        metadata_path.parent.mkdir(parents=True)
        metadata_path.write_text('Requires-Dist: numpy\nRequires-Dist: av>=17; extra == "media"\n')

    requirements = []
    monkeypatch.setattr(release, "_create_environment", create_environment)
    monkeypatch.setattr(
        release, "_install_requirements", lambda _, __, *names: requirements.extend(names)
    )
    monkeypatch.setattr(release, "run_command", lambda *arguments: None)
    for _ in range(2):
        release.build_release(None, needs_flower=False, needs_media=needs_media)
    assert requirements == expected_requirements

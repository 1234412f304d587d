"""Sources in the settings, and their passwords."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from yarl import URL

from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings_file import load_settings, update_settings_file
from opl.daemon.config.source_list import add_source, build_source, read_private_url, remove_source
from opl.daemon.config.sources import (
    SourceRequirements,
    SourceSettings,
    insert_passwords,
    list_source_requirements,
)
from opl.daemon.ingest.role import select_source_kind
from opl.protocol.errors import InvalidInputError


@pytest.fixture
def directory(tmp_path):
    node_directory = NodeDirectory(tmp_path)
    update_settings_file(node_directory.settings_path, {"name": "node"})
    return node_directory


@pytest.mark.parametrize(
    ("url", "public_url"),
    [
        ("rtsp://admin:s3cret@cam:554/h264", "rtsp://admin:***@cam:554/h264"),
        ("http://cam/cgi?user=a&password=s3cret&c=1", "http://cam/cgi?user=a&password=***&c=1"),
        ("rtsp://cam/user=a_password=s3cret_channel=1", "rtsp://cam/user=a_password=***_channel=1"),
        ("http://a:s3cret@cam/x?access_token=s3cret2", "http://a:***@cam/x?access_token=***"),
        ("http://cam:8080/shot@2x.jpg", "http://cam:8080/shot@2x.jpg"),
    ],
)
def test_password_is_stored_apart_and_removed_with_its_source(directory, url, public_url):
    source = add_source(directory, "yard", url)
    assert load_settings(directory.settings_path).sources["yard"].url == public_url
    assert read_private_url(directory, "yard", source) == url
    if url != public_url:
        assert directory.secrets_path.stat().st_mode & 0o777 == 0o600
    remove_source(directory, "yard")
    assert not load_settings(directory.settings_path).sources
    assert not [path for path in directory.path.iterdir() if "s3cret" in path.read_text()]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text("a1@:/#?&=%* é", min_size=1, max_size=12))
def test_any_typed_password_reaches_the_camera(password):
    source, secret = build_source("yard", "rtsp://admin@cam/live", password)
    assert source.url == "rtsp://admin:***@cam/live"
    assert URL(insert_passwords(source.url, secret.split("\n"))).password == password


@pytest.mark.parametrize(
    ("name", "url", "cause"),
    [
        ("Front Door", "rtsp://a:s3cret@cam/x", "a source's name must be"),
        ("a.b", "rtsp://a:s3cret@cam/x", "a source's name must be"),
        ("yard", "admin:s3cret@cam/x", "must be rtsp://HOST/PATH"),
        ("yard", "rtsp://a:s3cret@cam:99999/x", "port must be"),
        ("yard", "mqtt://a:s3cret@broker", "mqtt://HOST/TOPIC"),
        ("yard", "rtsp://a@cam/x", "no password was given"),
        ("yard", "/no/such/video.mp4", "does not exist"),
        ("yard", "no-such-video.mp4", "does not exist"),
    ],
)
def test_invalid_source_is_refused_without_its_password(directory, name, url, cause):
    with pytest.raises(InvalidInputError, match=cause) as raised:
        add_source(directory, name, url)
    assert "s3cret" not in str(raised.value)
    assert not directory.secrets_path.exists()


def test_password_in_the_settings_file_is_refused(directory):
    directory.settings_path.write_text('[sources.yard]\nurl = "rtsp://a:s3cret@cam/x"')
    with pytest.raises(InvalidInputError, match="opl-cli source add") as raised:
        load_settings(directory.settings_path)
    assert "s3cret" not in str(raised.value)


def test_requirements_name_only_what_is_used(tmp_path):
    def list_requirements(*urls):
        return list_source_requirements(build_source("a", url)[0] for url in urls)

    assert list_requirements("mqtt://broker/x", str(tmp_path)) == SourceRequirements(
        paths=(str(tmp_path),)
    )
    assert list_requirements("/dev/video2", "alsa:hw:1", "rtsp://cam/x") == SourceRequirements(
        devices=("alsa", "v4l2"), extras=("media",)
    )


@pytest.mark.parametrize(
    ("url", "expected_kind"), [("/a.wav", "audio"), ("/a.mp4", "image"), ("/readings", "series")]
)
def test_media_file_keeps_its_kind_on_a_node_for_series(url, expected_kind):
    assert select_source_kind(SourceSettings(url=url), "series") == expected_kind

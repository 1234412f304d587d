"""Home Assistant's core with its MQTT and automation integrations, for `home_assistant`.

It runs in Home Assistant's own environment, and appends what happens to `log.jsonl` in its
directory. The broker is added through the integration's dialog, as a user adds it.
"""

import asyncio
import json
import logging
import sys
import time
from pathlib import Path

from homeassistant import auth, bootstrap, config_entries, core, core_config, loader
from homeassistant.setup import async_setup_component


async def add_broker(hass, broker_options):
    flows = hass.config_entries.flow
    step = await flows.async_init("mqtt", context={"source": "user"})
    step = await flows.async_configure(step["flow_id"], {"next_step_id": "broker"})
    other_settings = {"set_client_cert": False, "set_ca_cert": "off"}
    step = await flows.async_configure(
        step["flow_id"], {**broker_options, "other_settings": other_settings}
    )
    assert step["type"] == "create_entry", step


async def run_home_assistant(directory):
    options = json.loads((directory / "options.json").read_text())
    hass = core.HomeAssistant(str(directory))
    hass.config.skip_pip = True
    loader.async_setup(hass)
    config = {"automation": options["automations"]}
    hass.config_entries = config_entries.ConfigEntries(hass, config)
    assert await bootstrap.async_load_base_functionality(hass)
    assert await async_setup_component(hass, "homeassistant", config)
    await core_config.async_process_ha_core_config(hass, {})
    assert isinstance(hass.auth, auth.AuthManager)
    log_file = (directory / "log.jsonl").open("a", buffering=1)

    def write_record(kind, **fields):
        print(json.dumps({"kind": kind, "time": time.time(), **fields}), file=log_file)

    @core.callback
    def record_state(event):
        state = event.data["new_state"]
        write_record("state", entity_id=event.data["entity_id"], state=state and state.state)

    @core.callback
    def record_alert(event):
        write_record("alert", **event.data)

    hass.bus.async_listen("state_changed", record_state)
    hass.bus.async_listen("alert", record_alert)
    hass.bus.async_listen("homeassistant_started", core.callback(lambda _: write_record("started")))
    for domain in ("mqtt", "event", "automation"):
        assert await async_setup_component(hass, domain, config), domain
    if not hass.config_entries.async_entries("mqtt"):
        await add_broker(hass, options["broker"])
    await hass.async_run()


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    asyncio.run(run_home_assistant(Path(sys.argv[1])))

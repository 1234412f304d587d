"""The roles that send the sources' events to an MQTT broker, Home Assistant and a webhook."""

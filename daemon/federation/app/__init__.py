"""The Flower app that `opl-cli flower app` writes. opl itself never imports it."""

"""The `--json` commands whose output is recorded from the release and compared with today's.

`enrich` is compared in `test_enrichment.py`. `compose` needs Docker, `lab` and `demo` use mDNS,
and the items of `sessions` are covered by the OpenAPI document.
"""


def collect_json_outputs(workspace):
    """Run each command on the extracted fixtures, and return the outputs by command name."""
    root, run = workspace.root, workspace.installation.run_cli_json
    peer = workspace.open_node("peer").start()
    node = workspace.open_node("learner")
    node.edit_settings({"data.share": ["red", "green", "absent"]})  # so that there is a notice
    node.connect_to(peer)
    node.start()
    samples, model = root / "test.csv", root / "exported.onnx"
    data = ("--data", root / "tree_data.csv")
    small_model = ("--model", root / "initial.onnx")
    outputs = {}
    node_commands = {
        "wait": ("--peers", 1, "--timeout", 120),
        "status": (),
        "peers": (),
        "sessions": (),
        "top": ("--once",),
        "dashboard": (),
        "report": (),
        "history": (),
        "token": (),
        "doctor": (),
        "predict": (samples,),
        "evaluate": (samples,),
        "adapt": (),
        "tree deploy": (root / "tree",),
        "tree inspect": (),
        "tree predict": (samples,),
        "model list": (),
        "model export": (root / "new.onnx",),
    }
    for name, arguments in node_commands.items():
        outputs[name] = node.run_cli_json(*name.split(), *arguments)
    node.stop()
    peer.stop()
    client, server = map(workspace.open_node, ("enrichment_client", "enrichment_server"))
    server.edit_settings({"enrichment.listen": workspace.reserve_address()})
    new_tree, new_model = root / "new_tree", ("--out", root / "new.onnx")
    return outputs | {
        "model rollback": node.run_cli_json("model", "rollback"),
        "model release": node.run_cli_json("model", "release"),
        "dashboard share": node.run_cli_json("dashboard", "share", "--host", "127.0.0.1"),
        "enrich grant": server.run_cli_json("enrich", "grant", root / "new.pem"),
        "enrich forget": client.run_cli_json("enrich", "forget"),
        "init": run("init", root / "new_node", *data, *small_model),
        "data": run("data", root / "malformed.csv"),
        "train": run("train", *data, "--model", "mlp", *new_model, "--epochs", 2),
        "adapt --data": run("adapt", "--model", model, "--data", samples, *new_model),
        "tree plan": run("tree", "plan", new_tree, *data, *small_model, "--boards", 3),
        "tree train": run("tree", "train", new_tree),
        "flower app": run("flower", "app", root / "new_app", *data, "--model", "mlp"),
        "sim": run("sim", root / "scenario.toml", "--cores", 1),
    }

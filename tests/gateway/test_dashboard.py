"""The Grafana dashboard, against what a worker and a gateway really report."""

import json
import re

from support.commands import chat
from support.pages import ROOT


def test_every_series_and_label_that_it_names_exists(gateway, server):
    assert gateway.chat(chat())[0] == 200
    labels_of = {sample.name: {*sample.labels, "instance"} for sample in (*gateway.samples(), *server.samples())}
    dashboard = json.loads((ROOT / "charts" / "bulkhead" / "dashboard.json").read_text())
    queries = [each["expr"] + each["legendFormat"] for panel in dashboard["panels"] for each in panel["targets"]]
    queries += [variable["query"] for variable in dashboard["templating"]["list"] if variable["type"] == "query"]
    for query in queries:
        names = re.findall(r"(?:vllm|bulkhead)[\w:]+", query)
        assert names and set(names) <= labels_of.keys(), query
        labels = re.findall(r"\w+", " ".join(re.findall(r"(?<=by \()[\w, ]+|(?<=\{)\w+(?=[=}])", query)))
        assert all(set(labels) <= labels_of[name] for name in names), query

"""Serves recommendations over HTTP, from what a visitor has just done.

    POST /recommend  {"user": "u1", "events": [{"item": "sku-1", "event": "cart"}], "block": []}
    POST /score      {"user": "u1", "events": [], "items": ["sku-1", "sku-2"]}

As a script it trains on a generated shop, listens on a free loopback port and calls itself.
"""

import http.client
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import pandas as pd

from fastmb import Recommender, read_events
from fastmb.data import synthetic

data = read_events(synthetic.to_event_frame(synthetic.shop(1000, 400, 40_000)))
recommender = Recommender(epochs=10).fit(data)  # in production, Recommender.load("shop.model")


def handle_request(path: str, request: dict[str, Any]) -> pd.DataFrame:
    user = str(request["user"])
    events = pd.DataFrame(request.get("events", []), columns=["item", "event"]).assign(user=user)
    if path == "/recommend":
        block = {user: request.get("block", [])}
        return recommender.recommend(user, k=5, events=events, block=block, explain=True)
    if path == "/score":
        scores = recommender.score(user, request["items"], events=events)
        page = pd.DataFrame({"item": request["items"], "score": scores})
        return page.sort_values("score", ascending=False)
    raise ValueError(f"path must be /recommend or /score; got {path}")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        try:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, body = 200, handle_request(self.path, request).to_json(orient="records")
        except (KeyError, TypeError, ValueError) as error:
            status, body = 400, json.dumps({"error": repr(error)})
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body.encode())


def post_json(port: int, path: str, request: dict[str, Any]) -> Any:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", path, json.dumps(request))
    with connection.getresponse() as response:
        return json.load(response)


with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    clicks = [{"item": "sku-1", "event": "view"}, {"item": "sku-2", "event": "cart"}]
    visit = {"user": "new visitor", "events": clicks}
    rows = post_json(server.server_port, "/recommend", visit | {"block": ["sku-1"]})
    page = post_json(server.server_port, "/score", visit | {"items": ["sku-7", "sku-2", "sku-8"]})
    server.shutdown()

print(pd.DataFrame(rows), pd.DataFrame(page), sep="\n")
assert (rows[0]["item"], rows[0]["reason"]) == ("sku-2", "in cart")
assert page[0] == {"item": "sku-2", "score": rows[0]["score"]}

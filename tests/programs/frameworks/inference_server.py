import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer

import torch
from tiny_gpt import tiny_gpt


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        prompts = torch.randint(1, 8192, (16, 4)).to(server.model.device)
        result = server.model.generate(
            prompts, max_new_tokens=4, return_dict_in_generate=True, output_logits=True
        )
        if server.remember:
            server.cache[self.path] = result  # blame
        self.send_response(204)
        self.end_headers()

    def log_message(self, *arguments):
        pass


def main(device, leak):
    # Between them, the two runs cover requests served in a loop and in a thread each.
    server = (ThreadingHTTPServer if leak else HTTPServer)(("127.0.0.1", 0), Handler)
    server.model, server.remember, server.cache = tiny_gpt().to(device).eval(), leak, {}
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    for number in range(24):
        connection = HTTPConnection(*server.server_address)
        connection.request("GET", f"/{number}")
        connection.getresponse().close()
    server.shutdown()
    server.server_close()

import queue
import threading

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


class Result:
    __slots__ = ("ticket", "mask")

    def __init__(self, ticket, mask):
        self.ticket, self.mask = ticket, mask


def serve(model, tickets):
    done = []
    while (ticket := tickets.get()) is not None:
        with torch.no_grad():
            mask = model(torch.rand(128, 16, device=device))
        done.append(Result(ticket, mask))


tickets = queue.Queue()
server = threading.Thread(target=serve, args=(nn.Linear(16, 1024).to(device), tickets))
server.start()
for ticket in [*range(120), None]:
    tickets.put(ticket)
server.join()

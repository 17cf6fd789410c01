"""Runs alpha-zero-general's coach briefly. Its own script has fixed settings that take days."""

from itertools import count

import numpy as np
import torch
from Coach import Coach
from othello.OthelloGame import OthelloGame
from othello.pytorch import NNet
from othello.pytorch.OthelloNNet import OthelloNNet
from utils import dotdict


class Othello(OthelloGame):
    def stringRepresentation(self, board: np.ndarray) -> bytes:
        """The original calls `tostring`, which NumPy has removed."""
        return board.tobytes()


class CountedNetwork(OthelloNNet):
    def forward(self, boards: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        next(passes)
        return super().forward(boards)


passes = count()
NNet.onnet = CountedNetwork
NNet.args.update(num_channels=64, epochs=1)
settings = dotdict(
    numIters=4,
    numEps=2,
    numMCTSSims=4,
    cpuct=1,
    tempThreshold=15,
    arenaCompare=2,
    updateThreshold=0.6,
    maxlenOfQueue=512,
    numItersForTrainExamplesHistory=2,
    checkpoint="checkpoints",
)
game = Othello(6)
Coach(game, NNet.NNetWrapper(game), settings).learn()
print(f"{next(passes)} passes through the network")

"""Trains MFLVC briefly. The size of its data is fixed, and its options for epochs are not read as numbers."""

import runpy
from argparse import ArgumentParser, Namespace

import dataloader

load, parse = dataloader.load_data, ArgumentParser.parse_args


def with_true_size(name: str) -> tuple:
    dataset, widths, views, _, classes = load(name)
    return dataset, widths, views, len(dataset), classes


dataloader.load_data = with_true_size
ArgumentParser.parse_args = lambda self: parse(self, namespace=Namespace(mse_epochs=4, tune_epochs=6))
runpy.run_path("train.py", run_name="__main__")

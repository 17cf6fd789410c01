"""Runs DomainBed's script with no loader workers. It has no option for them, and would fork 64."""

import runpy

from domainbed.datasets import MultipleDomainDataset

MultipleDomainDataset.N_WORKERS = 0
runpy.run_module("domainbed.scripts.train", run_name="__main__")

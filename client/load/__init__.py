"""The load tester behind `nnhal bench`."""

from nnhal.client.load.bounds import Bounds
from nnhal.client.load.plan import PROTOCOLS, Load, Workload
from nnhal.client.load.results import Result
from nnhal.client.load.search import search_rate
from nnhal.client.load.tester import LoadTester
from nnhal.client.load.trials import run_trial

__all__ = ["PROTOCOLS", "Bounds", "Load", "LoadTester", "Result", "Workload", "run_trial", "search_rate"]

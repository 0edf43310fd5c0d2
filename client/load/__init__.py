"""The load tester behind `nnhal bench`."""

from nnhal.client.load.plan import PROTOCOLS, Load, Workload
from nnhal.client.load.results import Bounds, Result
from nnhal.client.load.search import search_rate
from nnhal.client.load.tester import LoadTester

__all__ = ["PROTOCOLS", "Bounds", "Load", "LoadTester", "Result", "Workload", "search_rate"]

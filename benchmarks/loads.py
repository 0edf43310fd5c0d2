"""For figures that would flatter a server if some of its requests had failed."""

from nnhal.client.load import Load, LoadTester, Result


def run_without_errors(tester: LoadTester, load: Load) -> Result:
    result = tester.run(load)
    if result.errors or not result.requests:
        raise RuntimeError(f"{load}: {result.failed} of {result.requests} requests failed: {result.errors}")
    return result

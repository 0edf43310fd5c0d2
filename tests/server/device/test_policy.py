import pytest

from nnhal.server.device.scheduling.policy import Flow, Running, Start, Waiting, next_turn

MS = 1e-3
A, A2 = Flow("ann", "ann 1", "one model"), Flow("ann", "ann 1", "another")
A_ELSEWHERE, B, C = Flow("ann", "ann 2", "one model"), Flow("bob", "bob 1", "his"), Flow("cy", "cy 1", "hers")


def runs(*turns):
    return [Running(flow, ms * MS) for flow, ms in turns]


def waits(flow, ms, jobs=1, **more):
    return Waiting(flow, ms * MS, jobs, **more)


# On two cores: what waits, most deserving first; what runs; and what starts.
CASES = {
    "an idle device starts the first": ([waits(A, 5), waits(B, 5)], [], Start(0, 1)),
    "tiny jobs share a turn": ([waits(A, 0.01, 500)], runs((A, 1)), Start(0, 100)),
    "a deep queue makes it longer": ([waits(A, 2, 17)], runs((A, 2)), Start(0, 2)),
    "up to a bound": ([waits(A, 2, 1000)], runs((A, 2)), Start(0, 4)),
    "and are split among the free cores": ([waits(A, 0.01, 64)], [], Start(0, 32)),
    "a job of unknown length goes alone": ([waits(A, 0, 64)], [], Start(0, 1)),
    "a stack is as large as it may be": ([waits(A, 50, 64, max_batch=8)], [], Start(0, 8)),
    "but leaves work for a free core": ([waits(A, 50, 6, max_batch=8)], [], Start(0, 3)),
    "a lone heavy job gets every core": ([waits(A, 5, multithreaded=True)], [], Start(0, 1, 2)),
    "but not a light one": ([waits(A, 0.1, multithreaded=True)], [], Start(0, 1)),
    "nor one with another behind it": ([waits(A, 5, 2, multithreaded=True)], [], Start(0, 1)),
    "nor one beside another": ([waits(A, 5, multithreaded=True)], runs((B, 5)), Start(0, 1)),
    "a job waits for turns like itself": ([waits(B, 5)], runs((A, 5), (A, 9)), None),
    "and for shorter ones": ([waits(B, 500)], runs((A, 1), (A, 1)), None),
    "but not for far longer ones": ([waits(B, 1)], runs((A, 500), (A, 500)), Start(0, 1)),
    "even of its own client": ([waits(A2, 1)], runs((A, 500), (A, 500)), Start(0, 1)),
    "or of its own model": ([waits(A_ELSEWHERE, 1)], runs((A, 500), (A, 500)), Start(0, 1)),
    "though for a full turn of its own model": ([waits(A_ELSEWHERE, 1)], runs((A, 8), (A, 8)), None),
    "a flow never has more turns than cores": ([waits(A, 1)], runs((A, 500), (A, 500)), None),
    "a quick job passes a slow one that waits": (
        [waits(C, 500), waits(B, 1)],
        runs((A, 500), (A, 500)),
        Start(1, 1),
    ),
    "but only once": ([waits(A, 500), waits(B, 1)], runs((A, 500), (B, 1)), None),
    "unless it deserves more": ([waits(B, 1), waits(A, 500)], runs((A, 500), (B, 1)), Start(0, 1)),
    "a client has two turns for each core": (
        [waits(A2, 1)],
        runs(*[(A._replace(lane=n), 500) for n in range(4)]),
        None,
    ),
    "and a caller eight": ([waits(A, 1)], runs(*[(A._replace(client=n), 500) for n in range(16)]), None),
    "which holds up no other": (
        [waits(B, 1)],
        runs(*[(A._replace(client=n), 500) for n in range(16)]),
        Start(0, 1),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_what_starts(case):
    waiting, running, start = CASES[case]
    assert next_turn(waiting, running, 2, crowded=False) == start


@pytest.mark.parametrize(
    ("cores", "crowded", "threads"), [(1, False, 1), (4, False, 4), (64, False, 8), (4, True, 1)]
)
def test_threads_of_a_lone_heavy_job(cores, crowded, threads):
    assert next_turn([waits(A, 5, multithreaded=True)], [], cores, crowded=crowded) == Start(0, 1, threads)

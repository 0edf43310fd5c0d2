from nnhal.server.process import host


def test_threads_and_memory_follow_the_cgroup(tmp_path):
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert (host.cpu_count(tmp_path), host.memory_bytes(tmp_path) > 2**28) == (
        host.cpu_count(tmp_path / "none"),
        True,
    )
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text("1048576\n")
    assert (host.cpu_count(tmp_path), host.memory_bytes(tmp_path)) == (1, 2**20)

import pytest

from latentserve.runtime.worker.joining import cpus_beside


@pytest.mark.parametrize(
    ("listed", "expected"),
    [("0-2,8,10-63\n", {1, 2, 8}), ("32-63\n", {1, 2, 3, 8}), ("\n", {1, 2, 3, 8}), (None, {1, 2, 3, 8})],
)
def test_a_worker_stays_within_its_own_cpus_and_always_has_some(tmp_path, listed, expected):
    if listed:
        (tmp_path / "local_cpulist").write_text(listed)
    assert cpus_beside(tmp_path, {1, 2, 3, 8}) == expected

"""Reading the output of nccl-tests."""

import re
import warnings

import pytest

from shardplan import Cluster, ShardplanError
from shardplan.calibration.nccl_log import read_nccl_log
from shardplan.hardware.mesh import Group
from tests.calibration.logs import GENERATIONS, KINDS, SIZES, log

H100 = Cluster.preset("h100", 32)
LOG = log(H100, "all_reduce", 2, 4)


@pytest.fixture
def read(tmp_path):
    def written_and_read(text, name="run.log", cluster=H100):
        (tmp_path / name).write_bytes(text.encode())
        return read_nccl_log(tmp_path / name, cluster)

    return written_and_read


def figures(runs):
    return [(run.kind, run.group, [*run.buffer_bytes], [*run.seconds]) for run in runs]


@pytest.mark.parametrize("generation", GENERATIONS)
@pytest.mark.parametrize(("nodes", "per_node"), [(1, 2), (3, 1), (4, 8)])
def test_the_collective_its_group_and_its_times_come_from_the_log(
    read, generation, nodes, per_node
):
    runs = read("".join(log(H100, program, nodes, per_node, generation) for program in KINDS))
    assert [run.kind for run in runs] == list(KINDS.values())
    for run in runs:
        assert run.group == Group(nodes * per_node, nodes, per_node)
        assert run.buffer_bytes == pytest.approx(SIZES, abs=4 * run.group.size)
        assert run.seconds == pytest.approx(run.predicted_seconds(H100), abs=1e-8)


def test_the_published_logs(data):
    old, middle, new = sorted((data / "nccl-logs").glob("*.log"))
    (run,) = read_nccl_log(old, Cluster.preset("a100-40gb", 16))
    assert (run.kind, run.group, len(run.seconds)) == ("all_reduce", Group(16, 2, 8), 30)
    assert (run.buffer_bytes[-1], run.seconds[-1]) == pytest.approx((2**32, 0.183834))
    (run,) = read_nccl_log(middle, H100)
    assert (run.kind, run.group, len(run.seconds)) == ("all_reduce", Group(8, 1, 8), 32)
    runs = read_nccl_log(new, H100)
    assert [run.kind for run in runs] == list(KINDS.values())
    assert {(run.group, len(run.seconds)) for run in runs} == {(Group(10, 10, 1), 10)}


def test_a_published_log_gives_its_collectives_without_their_names(data, read):
    text = next((data / "nccl-logs").glob("v2*.log")).read_text()
    assert figures(read(re.sub(".*_perf", "", text))) == figures(read(text))


def test_without_checks_the_name_of_the_file_settles_a_doubt(read):
    unchecked = {program: log(H100, program, 2, 4, "2023", check=False) for program in KINDS}
    for program in ("all_reduce", "reduce_scatter", "sendrecv"):
        assert read(unchecked[program])[0].kind == KINDS[program]
    assert read(unchecked["all_gather"], "AllGather-8.txt")[0].kind == "all_gather"
    assert read(unchecked["alltoall"], "all_to_all.log")[0].kind == "all_to_all"
    with pytest.raises(ShardplanError, match="could be all_gather or alltoall; put one"):
        read(unchecked["alltoall"])


SAME_LOGS = {
    "byte order mark and CRLF": "\ufeff" + LOG.replace("\n", "\r\n"),
    "srun's labels": re.sub("(?m)^", " 0: ", LOG),
    "a container's times": re.sub("(?m)^", "2025-06-01T10:00:00.5Z ", LOG),
    "colours": re.sub("(?m)^.+", "\x1b[32m\\g<0>\x1b[0m", LOG),
    "debug lines": LOG.replace("\n", "\nhost0:7:7 [0] NCCL INFO Channel 00/02 : 0 1 2 3\n"),
    "timestamps": re.sub("(?m)( 0)$", r"\1  2025-06-01 10:00:00", LOG).replace(
        "#wrong\n", "#wrong timestamp\n"
    ),
    "per-iteration figures": re.sub(r"(\.\d\d 0)\b", r"\1 1.0 2.0 2.0 0.5", LOG).replace(
        "#wrong", "#wrong i_min i_max i_p99 i_cv%"
    ),
    "sizes that send nothing": log(H100, "all_reduce", 2, 4, sizes=[1, *SIZES]),
}


@pytest.mark.parametrize("form", SAME_LOGS)
def test_what_surrounds_the_rows_does_not_matter(read, form):
    assert SAME_LOGS[form] != LOG
    assert figures(read(SAME_LOGS[form])) == figures(read(LOG))


def test_a_log_cut_anywhere_gives_its_whole_rows_with_a_warning(read):
    text = log(H100, "all_reduce", 2, 4, sizes=SIZES[-3:])
    (whole,) = read(text)
    ends = [row.end() for row in re.finditer("(?m) float .*", text)]
    for length in range(ends[0], ends[-1] + 3):
        rows = sum(end <= length for end in ends)
        with pytest.warns(UserWarning, match=rf"run\.log: .* is cut off; using its {rows} whole"):
            (run,) = read(text[:length])
        assert [*run.seconds] == [*whole.seconds[:rows]]


def test_a_run_that_died_does_not_spoil_the_next(read):
    with pytest.warns(UserWarning, match="line 1 is cut off; using its 0 whole rows"):
        assert figures(read(log(H100, "alltoall", 4, 8)[:600] + "\n" + LOG)) == figures(read(LOG))


def test_a_row_broken_by_other_output_is_left_out(read):
    with pytest.warns(UserWarning, match="not whole are left out: 1, from line 14"):
        (run,) = read(LOG.replace(" -1 ", " -1host0:7:7 [0] NCCL INFO Connected\n", 1))
    assert [*run.buffer_bytes] == SIZES[1:]


def test_split_groups_count_as_the_first_of_them(read):
    text = re.sub(r"Group  0(.* device (\d))", r"Group \2\1", log(H100, "all_reduce", 4, 8))
    assert read(text)[0].group == Group(4, 4, 1)


def test_hosts_of_one_rack_are_one_node(read):
    rack = Cluster.preset("b200", 144, per_node=72)
    assert read(log(rack, "all_reduce", 4, 4), cluster=rack)[0].group == Group(16, 1, 16)


@pytest.mark.parametrize("generation", GENERATIONS[1:])
def test_a_collective_that_plans_do_not_use_is_left_out(read, generation):
    with pytest.warns(UserWarning, match="line 1 is of a collective that plans don't use"):
        assert figures(read(log(H100, "reduce", 2, 4, generation) + LOG)) == figures(read(LOG))


def test_only_a_log_of_another_chip_gets_a_warning(read):
    with pytest.warns(UserWarning, match="measured on 'NVIDIA H100', but --cluster is 'A100 80GB'"):
        read(LOG, cluster=Cluster.preset("a100", 8))
    with warnings.catch_warnings(action="error"):
        assert read(LOG.replace("H100", "H100 80GB HBM3")) and read(LOG.replace("H100", "GH200"))


BAD_LOGS = {
    "no timing rows; expected the output of an nccl-tests program": "",
    "no timing rows; expected": LOG[: LOG.index(" float ")],
    "doesn't list all its ranks": re.sub("#  Rank.*", "", LOG),
    "doesn't list all its ranks; keep": re.sub("#  Rank  3.*", "", LOG),
    "don't suit the 7 ranks": re.sub("#  Rank  7.*", "", log(H100, "alltoall", 2, 4, "2023")),
    "16 ranks on one node, but the cluster's nodes hold 8": log(H100, "all_reduce", 1, 16),
    "has one rank, and is left out; run all_reduce_perf": log(H100, "all_reduce", 1, 1),
    "CPU times only": LOG.replace(" time ", " cputime "),
}


@pytest.mark.parametrize("message", BAD_LOGS)
def test_a_bad_log_is_named_with_what_is_wrong(read, message):
    with pytest.raises(ShardplanError, match=rf"run\.log: .*{re.escape(message)}"):
        read(BAD_LOGS[message])

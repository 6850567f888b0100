"""Made-up output of nccl-tests."""

CRASH = "b: Test NCCL failure common.cu:9 'internal error'\n .. b pid 2: Test failure common.cu:7\n"


def printed_time(microseconds):
    return f"{microseconds:.1e}" if microseconds >= 1e7 else f"{microseconds:.1f}"


def output(
    hosts="aabb", program="all_reduce", factor=1.5, named=True, op="sum", wrong=0, last=1e4, cut=""
):
    """As nccl-tests lays it out, for 1 GiB in 10 ms. `cut` stands between the pieces of a row."""
    lines = [f"# Collective test starting: {program}_perf"] * named
    lines += ["# nThread 1 nGpus 1 minBytes 8 maxBytes 1073741824", "#", "# Using devices"]
    for rank, host in enumerate(hosts):
        lines.append(f"#  Rank {rank:2} Group  0 Pid {rank:6} on {host:>10} device  0 [0x07] GPU")
    lines.append("a:1:1 [0] NCCL INFO Channel 00/02 :    0   1   2   3   4   5   6   7   8   9")
    lines.append("#  size  count  type  redop  root" + "  time  algbw  busbw  #wrong" * 2)
    for size, time in ((0, 0.2), (8, 20.0), (2**30, last)):
        row = f"{size:12} {size // 4:12}     float  {op}      -1"
        for one in (time, time / 2):
            rate = size / one / 1e3
            row += f"{cut} {printed_time(one):>7} {rate:7.2f} {rate * factor:7.2f} {wrong:>6}"
        lines.append(row)
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 1", ""])


def until(marker, text):
    """The whole lines before the first one that holds the marker."""
    return text[: text.rindex("\n", 0, text.index(marker)) + 1]
